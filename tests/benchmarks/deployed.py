"""Benchmarks with a store and with workers. The servers run here, and share the same cores."""

import itertools
import random
import tempfile
import time
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from pathlib import Path

import anyio
import psutil

from orchestrator import Agent, Config, Orchestrator, delegate_to
from orchestrator.testing import ScriptedModel, code
from tests import servers
from tests.agents import agent
from tests.benchmarks.harness import benchmark, race, report, same, timed
from tests.processes import SPIN, guests
from tests.temporal.fleet import Notes, call, workers_on
from tests.temporal.team import Mirror, Puppet

LATENCY = 0.5


async def ponder(request):
    await anyio.sleep(LATENCY)
    return "Done."


class Thinker(Agent):
    """Asks its model once."""

    config = Config(model=ScriptedModel(ponder))


@contextmanager
def stores():
    with tempfile.TemporaryDirectory() as folder, servers.Postgres(fsync=True) as postgres:
        yield {"SQLite": f"sqlite:///{folder}/agents.db", "PostgreSQL": postgres.new_database()}


@benchmark
async def stored_step():
    steps = 20
    lead = agent("Lead", *[code("n = (n or 0) + 1")] * (steps - 1), code("finish(n)"))

    async def turn(orc):
        same((await orc.execute(lead, "Go.", max_iterations=steps)).value, steps - 1)

    with stores() as urls:
        async with AsyncExitStack() as stack:
            contenders = {}
            for name, url in {"in memory": None, **urls}.items():
                orc = await stack.enter_async_context(Orchestrator(store=url))
                contenders[name] = timed(partial(turn, orc), per=steps)
            report("A step: one request and one snippet", await race(contenders, rounds=15))


@benchmark
async def stored_step_beside_data():
    steps = 20
    snippets = [*[code("n = n + 1")] * (steps - 1), code("finish(n)")]

    async def turn(orc, language, size):
        lead = agent("Lead", *snippets, language=language)
        chat = await orc.start(lead, binding_scope="conversation", max_iterations=steps)
        made = {"lua": f"('a'):rep({size})", "python": f"'a' * {size}"}[language]
        (await chat.eval(f"n = 0; text = {made}")).unwrap()
        started = time.perf_counter()
        same((await chat.call("Go.")).value, steps - 1)
        seconds = time.perf_counter() - started
        await chat.stop()
        return 1000 * seconds / steps

    sizes = {"no data": 0, "0.5 MB": 500_000, "5 MB": 5_000_000, "50 MB": 50_000_000}
    with stores() as urls:
        for (name, url), language in itertools.product(urls.items(), ("lua", "python")):
            async with Orchestrator(store=url) as orc:
                contenders = {n: partial(turn, orc, language, size) for n, size in sizes.items()}
                samples = await race(contenders, rounds=7)
            title = f"A step in {language} on {name}, beside a large variable"
            report(title, samples, times=dict.fromkeys(list(sizes)[1:], 1.5), of="no data")


@benchmark
async def queued_call():
    lead = agent(agents=[delegate_to(Mirror, queue="east")])

    async def one_call(orc):
        same((await orc.eval(lead, "AgentTool.call(Mirror, 1).value")).value, 1)

    async def ended(orc, fleet, *, by_deadline):
        script = call("East", call("West", call("East", "note('on'); " + SPIN["lua"])))
        with tempfile.TemporaryDirectory() as folder:
            notes = Notes(Path(folder))
            chat = await orc.start(Puppet, sandbox_timeout=2, context=notes.context)
            if by_deadline:
                due = (await chat.eval(script)).trace.children[0].started + 2
            else:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(chat.eval, script)
                    await notes.until("on")
                    # The cancellation should fall anywhere between two of a worker's polls.
                    await anyio.sleep(random.random() / 2)
                    due = time.time()
                    tasks.cancel_scope.cancel()
            late = time.time() - due
            same((notes.texts(), [x for worker in fleet for x in guests(worker)]), (["on"], []))
            await chat.stop()
            return 1000 * late

    with stores() as urls, servers.temporal() as temporal:
        for name, url in urls.items():
            with workers_on(temporal.address, url, "east", "west", launch=psutil.Popen) as fleet:
                async with Orchestrator(store=url, temporal=temporal.address) as orc:
                    contenders = {
                        "a call": timed(partial(one_call, orc), pause=0.1),
                        "a deadline": partial(ended, orc, fleet, by_deadline=True),
                        "a cancellation": partial(ended, orc, fleet, by_deadline=False),
                    }
                    samples = await race(contenders, rounds=11)
            targets = {"a deadline": 1000, "a cancellation": 1000}
            report(f"Through Temporal, on {name}", samples, at_most=targets)


@benchmark
async def throughput():
    async def calls_a_second(orc, queue, slots):
        calls = min(slots * 12, 300)
        lead = agent(agents=[delegate_to(Thinker, queue=queue)], max_sub_agents=min(4 * slots, 100))
        tasks = f"t = {{}}; for i = 1, {calls} do t[i] = {{Thinker, 'Go.'}} end"
        psutil.cpu_percent()
        outcome = await orc.eval(lead, f"{tasks}; return AgentTool.gather(t)", sandbox_timeout=None)
        busy.setdefault(queue, []).append(psutil.cpu_percent())
        same(outcome.unwrap(), [["ok", "Done."]] * calls)
        return calls / outcome.trace.duration

    with servers.Postgres(fsync=True) as postgres, servers.temporal() as temporal:
        for slots in (4, 100):
            url, busy = postgres.new_database(), {}
            one, two = f"one worker, {slots} slots", f"two workers, {slots} slots"
            options = {"file": __file__, "options": ["--slots", str(slots), "--quiet"]}
            with workers_on(temporal.address, url, one, two, two, launch=psutil.Popen, **options):
                async with Orchestrator(store=url, temporal=temporal.address) as orc:
                    rates = {q: partial(calls_a_second, orc, q, slots) for q in (one, two)}
                    samples = await race(rates, rounds=5, unit="calls/s")
            report(f"A fan-out, with {LATENCY} s for each model request", samples)
            print(
                "  cores busy:", ", ".join(f"{sorted(x)[len(x) // 2]:.0f}%" for x in busy.values())
            )
