"""Measures what it takes to start sandboxes, and to keep them."""

import subprocess
import sys
import time
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import anyio
import psutil
from pydantic_monty import AsyncMonty

from sandbox import Sandbox
from tests.benchmarks.harness import benchmark, race, report, same, timed
from tests.benchmarks.sandboxes import LANGUAGES, value_of
from tests.processes import guests


async def open_and_run(name, pool, stack):
    if name == "monty":
        session = await stack.enter_async_context(pool.checkout())
        same(await session.feed_run("1 + 1"), 2)
    else:
        same(await value_of(await stack.enter_async_context(Sandbox(name)), "1 + 1"), 2)


@benchmark
async def open_run_close():
    async def once(name):
        async with AsyncExitStack() as stack:
            await open_and_run(name, pool, stack)

    async with AsyncMonty() as pool:
        contenders = {n: timed(partial(once, n), pause=0.01) for n in ("monty", *LANGUAGES)}
        samples = await race(contenders, rounds=15, each=20)
    report("Open, run, close; 10 ms apart", samples, times=dict.fromkeys(LANGUAGES, 2), of="monty")


async def with_200_open(name, measure):
    await anyio.sleep(0.5)  # the last round's processes are still exiting
    async with AsyncMonty(max_processes=200) as pool, AsyncExitStack() as stack:
        started = time.perf_counter()
        await anyio.gather(*(open_and_run(name, pool, stack) for _ in range(200)))
        return measure(name, time.perf_counter() - started)


@benchmark
async def open_200():
    def each(name, seconds):
        return 1000 * seconds / 200

    contenders = {n: partial(with_200_open, n, each) for n in ("monty", *LANGUAGES)}
    samples = await race(contenders, rounds=7)
    report("Open and run, 200 at once", samples, times={"lua": 1.5, "python": 1.3}, of="monty")


@benchmark
async def memory():
    def pss(name, seconds):
        family = psutil.Process().children(recursive=True)
        processes = [p for p in family if "monty" in p.name()] if name == "monty" else guests()
        same(len(processes), 200)
        return sum(process.memory_full_info().pss for process in processes) / 200 / 1e6

    contenders = {n: partial(with_200_open, n, pss) for n in ("monty", *LANGUAGES)}
    samples = await race(contenders, rounds=3, unit="MB")
    report(
        "Memory (PSS) of each of 200 live sandboxes", samples, at_most={"lua": 1.5, "python": 2.5}
    )


@benchmark
async def cold_start():
    program = "from sandbox import Sandbox; assert Sandbox({!r}).run_sync('1').value == 1"
    commands = {name: [sys.executable, "-c", program.format(name)] for name in LANGUAGES}
    commands["orchestrator --help"] = [Path(sys.executable).with_name("orchestrator"), "--help"]

    async def launch(command):
        subprocess.run(command, check=True, capture_output=True)

    samples = await race({n: timed(partial(launch, c)) for n, c in commands.items()}, rounds=11)
    report("A new interpreter, to its exit", samples, at_most=dict.fromkeys(commands, 500))
    languages = {name: samples[name] for name in LANGUAGES}
    report("The same, Python against Lua", languages, times={"python": 1.15}, of="lua")


IMPORTS = "import io, pandas as pd, matplotlib.pyplot as plt"
PLOT = f"""{IMPORTS}
totals = pd.DataFrame({{"shop": list("abab"), "sales": [1, 2, 3, 4]}}).groupby("shop").sales.sum()
figure, axes = plt.subplots()
bars = axes.bar(totals.index, totals)
"""
HEIGHTS = "[int(bar.get_height()) for bar in bars]"


@benchmark
async def further_sandbox_with_packages():
    async def interpreter():
        subprocess.run([sys.executable, "-c", IMPORTS], check=True)

    async def first_result(code):
        await anyio.sleep(0.1)  # the last sandbox's processes are still exiting
        started = time.perf_counter()
        async with Sandbox("python", allow_imports=["pandas", "matplotlib"]) as box:
            same(await value_of(box, code + HEIGHTS), [4, 6])
            return 1000 * (time.perf_counter() - started)

    plots = {
        "group and plot": partial(first_result, PLOT),
        "the same, and draw a PNG": partial(first_result, PLOT + "figure.savefig(io.BytesIO())\n"),
    }
    samples = await race({"a new interpreter": timed(interpreter), **plots}, rounds=9)
    report(
        "A further sandbox with pandas and matplotlib, to its first result",
        samples,
        times=dict.fromkeys(plots, 0.05),
        of="a new interpreter",
    )
