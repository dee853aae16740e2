"""Benchmarks with many sandboxes or agents at once, or beside a sandbox that misbehaves."""

import gc
import resource
import subprocess
import sys
import time
from contextlib import AsyncExitStack
from functools import partial

import anyio
import psutil

from orchestrator import Budget, Orchestrator, delegate_to
from orchestrator.testing import code
from sandbox import Limits, Sandbox
from tests.agents import agent
from tests.benchmarks.harness import Sample, benchmark, met, race, report, same, timed
from tests.floods import FLOODS, Stuck
from tests.processes import SPIN, guests, no_guests
from tests.stalls import ENDLESS, LONGEST_STALL, TENANTS, lags

HOST = psutil.Process()


def total_mb():
    return sum(p.memory_full_info().pss for p in [HOST, *HOST.children(recursive=True)]) / 1e6


@benchmark
async def live_sandboxes():
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )

    async def keep(n):
        box = await stack.enter_async_context(Sandbox("lua" if n % 2 else "python"))
        await box.run(f"n = {n}")
        return box

    async with AsyncExitStack() as stack:
        started = time.perf_counter()
        boxes = await anyio.gather(*map(keep, range(1000)))
        seconds = time.perf_counter() - started
        same([(await box.run("n")).value for box in boxes], [*range(1000)])
        print(f"\n{len(guests())} live sandboxes, from a soft limit of 1,024 descriptors")
        print(f"  opened in {seconds:.1f} s; {total_mb():.0f} MB in all")


@benchmark
async def idle_conversations():
    Lead = agent("Lead", lambda r: code(f"n = {r.task}; finish(1)"), binding_scope="conversation")
    async with Orchestrator() as orc:
        chats = [await orc.start(Lead) for _ in range(10_000)]
        for n, chat in enumerate(chats):
            same((await chat.call(n)).value, 1)
        await anyio.sleep(2)  # a conversation counts as idle after a second
        size = total_mb()
        same([(await chat.eval("n")).value for chat in chats[::100]], [*range(0, 10_000, 100)])
    print(f"\n10,000 idle conversations, each with a variable\n  {size:.0f} MB: {met(size < 2000)}")


@benchmark
async def endurance():
    def lead():  # a new one each time, because a scripted model keeps what it was asked
        Child = agent("Child", lambda r: code(SPIN["lua"] if r.task == "100" else "finish(1)"))
        return agent(
            agents=[Child, delegate_to(Child, alias="Hurried", budget=Budget(timeout=0.1))]
        )

    script = """
        local n = 0
        for i = 1, 99 do n = n + AgentTool.call(Child, i):unwrap() end
        return n, AgentTool.call(Hurried, 100).reason.error
    """
    print("\n20,000 delegations in a row, one in a hundred timing out")
    async with Orchestrator() as orc:
        for hundreds in range(1, 201):
            same((await orc.eval(lead(), script)).unwrap(), [99, "timeout"])
            if hundreds in (20, 100, 200):
                await no_guests()
                gc.collect()
                print(
                    f"  after {hundreds * 100:6,}: {HOST.memory_info().rss / 1e6:.1f} MB, "
                    f"{HOST.num_fds()} descriptors, {len(HOST.children(recursive=True))} processes"
                )


@benchmark
async def linearity():
    async def value(language, megabytes):
        rows = [{"id": n, "text": "x" * 80} for n in range(10_000 * megabytes)]
        async with Sandbox(language) as box:
            return await timed(lambda: check(box, rows))()

    async def check(box, rows):
        same((await box.run("x", inputs={"x": rows})).value, rows)

    async def fan_out(width):
        script = (
            f"t = {{}}; for i = 1, {width} do t[i] = {{Child, i}} end; return #AgentTool.gather(t)"
        )
        Lead = agent(agents=[agent("Child", code("finish(1)"))])
        same((await orc.eval(Lead, script)).value, width)

    async def steps(count):
        Lead = agent("Lead", *[code("x = 1")] * (count - 1), "done", max_iterations=None)
        same((await orc.execute(Lead, "go")).value, "done")

    async with Orchestrator() as orc:
        pairs = {
            **{f"MB in and out, {n}": (1, partial(partial, value, n)) for n in SPIN},
            "sub-agents": (100, lambda n: timed(partial(fan_out, n))),
            "steps": (20, lambda n: timed(partial(steps, n))),
        }
        for what, (size, contender) in pairs.items():
            samples = await race({f"{n} {what}": contender(n) for n in (size, 10 * size)}, rounds=5)
            small, large = samples.values()
            report(f"Ten times the work takes {large.median / small.median:.1f}x", samples)


@benchmark
async def untouched_variable():
    rows = [{"id": n, "text": "x" * 80} for n in range(50_000)]
    async with AsyncExitStack() as stack:
        contenders = {}
        for language in SPIN:
            for name, inputs in (("nothing kept", {}), ("5 MB kept", {"rows": rows})):
                box = await stack.enter_async_context(Sandbox(language))
                await box.run("1", inputs=inputs)
                contenders[f"{language}, {name}"] = timed(partial(box.run, "1 + 1"), pause=0.5)
        report("A reply, at a model's pace", await race(contenders, rounds=7))


@benchmark
async def bad_neighbours():
    async def echo(value):
        return value

    nuisances = {
        "nobody": None,
        "20 spinning": SPIN["lua"],
        "20 printing": "while true do print('x') end",
        "20 calling": "while true do echo(1) end",
        "20 sending big values": "t = {}; for i = 1, 1e5 do t[i] = {} end; while 1 do echo(t) end",
    }

    async def annoy(code):
        while True:
            async with Sandbox("lua", functions={"echo": echo}, limits=Limits(timeout=2)) as box:
                await box.run(code)

    print("\nBeside another tenant: the event loop's lag, and a trivial snippet's latency")
    async with Sandbox("lua") as box:
        for name, nuisance in nuisances.items():
            lag, latency = Sample([]), Sample([])
            async with anyio.create_task_group() as tasks:
                for _ in range(20 if nuisance else 0):
                    tasks.start_soon(annoy, nuisance)
                until = time.monotonic() + 4
                while time.monotonic() < until or len(lag.values) < 5:
                    lag.values.append(await timed(partial(anyio.sleep, 0.01))() - 10)
                    latency.values.append(await timed(partial(box.run, "1 + 1"))())
                tasks.cancel_scope.cancel()
            print(f"  {name:23}lag {lag}, worst {max(lag.values):.3g}; latency {latency}")


@benchmark
async def hostile_tenants():
    async def bystander(late):
        while True:
            started = time.perf_counter()
            outcome = await orc.eval(Bystander, "AgentTool.call(Stuck, 1)", sandbox_timeout=0.1)
            same(outcome.reason.error, "timeout")
            late.append(time.perf_counter() - started - 0.1)

    print("\nBeside a hostile tenant: the loop's worst lag, and a bystander's latest deadline")
    Bystander = agent("Bystander", agents=[Stuck])
    async with Orchestrator() as orc:
        await orc.execute(agent("Warm", code("1"), "done"), "go", language="python")
        await orc.eval(Bystander, "1")
        await orc.eval(agent(returns={"type": "integer"}), "1")  # this imports jsonschema
        gc.freeze()  # as the docs advise, since a full collection of the imports alone is too long
        for name, (make, _) in TENANTS.items():
            gc.collect()  # what the last tenant left
            late, timeout = [], 2 if name in ENDLESS else 60
            async with lags() as lag, anyio.create_task_group() as tasks:
                tasks.start_soon(bystander, late)
                await orc.execute(make(), "go", language="python", sandbox_timeout=timeout)
                await anyio.sleep(0.25)
                tasks.cancel_scope.cancel()
            worst, latest = 1000 * max(lag), 1000 * max(late)
            verdict = met(worst < 1000 * LONGEST_STALL and latest < 1000 * LONGEST_STALL + 50)
            print(f"  {name:29}lag {worst:3.0f} ms, deadline {latest:3.0f} ms late: {verdict}")
    print("\nThe growth of the host's peak memory, under the default max_tree_memory")
    for name in FLOODS:
        growth = int(subprocess.check_output([sys.executable, "-m", "tests.floods", name]))
        print(f"  {name:29}{growth} MB: {met(growth < 500)}")
