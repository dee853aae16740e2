"""With a store, and with workers. The servers are on this machine, and share its cores."""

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
from tests.benchmarks.harness import benchmark, race, report, same, timed
from tests.distributing.fleet import Notes, call, workers_on
from tests.distributing.team import Mirror, Puppet
from tests.orchestrating.agents import agent
from tests.processes import SPIN, workers

LATENCY = 0.5


async def ponder(request):
    await anyio.sleep(LATENCY)
    return "Done."


class Thinker(Agent):
    """Asks its model once."""

    config = Config(model=ScriptedModel(ponder))


@contextmanager
def stores():
    with tempfile.TemporaryDirectory() as folder, servers.Postgres() as postgres:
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
async def queued_call():
    lead = agent(agents=[delegate_to(Mirror, queue="east")])

    async def one_call(orc):
        same((await orc.eval(lead, "AgentTool.call(Mirror, 1).value")).value, 1)

    async def deadline(orc, fleet):
        with tempfile.TemporaryDirectory() as folder:
            notes = Notes(Path(folder))
            script = call("East", call("West", call("East", "note('on'); " + SPIN["lua"])))
            outcome = await orc.eval(Puppet, script, sandbox_timeout=2, context=notes.context)
            late = time.time() - outcome.trace.children[0].started - 2
            left = [process for worker in fleet for process in workers(worker)]
            same((outcome.reason.error, notes.texts(), left), ("timeout", ["on"], []))
            return 1000 * late

    with stores() as urls, servers.temporal() as temporal:
        for name, url in urls.items():
            with workers_on(temporal.address, url, "east", "west") as fleet:
                async with Orchestrator(store=url, temporal=temporal.address) as orc:
                    samples = await race(
                        {"a call": timed(partial(one_call, orc), pause=0.1)}, rounds=31
                    )
                    kill = {"a tree's end": partial(deadline, orc, fleet)}
                    samples |= await race(kill, rounds=11)
            report(f"Through Temporal, on {name}", samples, at_most={"a tree's end": 1000})


@benchmark
async def throughput():
    async def calls_a_second(orc, queue, slots):
        calls = min(slots * 12, 300)
        lead = agent(agents=[delegate_to(Thinker, queue=queue)], max_sub_agents=min(4 * slots, 100))
        script = (
            f"t = {{}}; for i = 1, {calls} do t[i] = {{Thinker, 'Go.'}} end; AgentTool.gather(t)"
        )
        psutil.cpu_percent()
        outcome = await orc.eval(lead, script, sandbox_timeout=None)
        busy.setdefault(queue, []).append(psutil.cpu_percent())
        same(outcome.value, [["ok", "Done."]] * calls)
        return calls / outcome.trace.duration

    with servers.Postgres() as postgres, servers.temporal() as temporal:
        for slots in (4, 100):
            url, busy = postgres.new_database(), {}
            one, two = f"one worker, {slots} slots", f"two workers, {slots} slots"
            options = {"file": __file__, "options": ["--slots", str(slots), "--quiet"]}
            with workers_on(temporal.address, url, one, two, two, **options):
                async with Orchestrator(store=url, temporal=temporal.address) as orc:
                    rates = {q: partial(calls_a_second, orc, q, slots) for q in (one, two)}
                    samples = await race(rates, rounds=5, unit="calls/s")
            report(f"A fan-out, with {LATENCY} s for each model request", samples)
            print(
                "  cores busy:", ", ".join(f"{sorted(x)[len(x) // 2]:.0f}%" for x in busy.values())
            )
