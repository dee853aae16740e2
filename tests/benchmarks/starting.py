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


ON_MONTY = """
from pydantic_monty import Monty
with Monty() as pool, pool.checkout() as session:
    print(session.feed_run("1 + 1"))
"""
IN_A_SANDBOX = """
from sandbox import Sandbox
with Sandbox({!r}) as box:
    print(box.run_sync("1 + 1").value)
"""


@benchmark
async def new_program():
    async def launch(program):
        same(subprocess.check_output([sys.executable, "-c", program]), b"2\n")

    programs = {"monty": ON_MONTY} | {name: IN_A_SANDBOX.format(name) for name in LANGUAGES}
    samples = await race({n: timed(partial(launch, p)) for n, p in programs.items()}, rounds=11)
    targets = dict.fromkeys(LANGUAGES, 2)
    report("A new program that gets one result", samples, times=targets, of="monty")


FIRST_TURN = """
import sys, time, anyio
from pydantic_ai import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from orchestrator import Agent, Config, Orchestrator

CODE = "import pandas as pd\\nfinish(str(pd.Series([1, 2, 3]).sum()))"
uses_pandas = sys.argv[1] == "pandas"

async def model(messages, info):
    await anyio.sleep(2)
    part = ToolCallPart("run_code", {"code": CODE}) if uses_pandas else TextPart("6")
    return ModelResponse([part])

class Analyst(Agent):
    "You add numbers."
    config = Config(
        model=FunctionModel(model),
        language="python",
        allow_imports=[] if sys.argv[1] == "nothing" else ["pandas"],
    )

async def main():
    async with Orchestrator() as orc:
        started = time.perf_counter()
        outcome = await orc.execute(Analyst, "Add 1, 2 and 3.")
        print(outcome.unwrap(), time.perf_counter() - started)

anyio.run(main)
"""


@benchmark
async def first_pandas_snippet():
    async def seconds_for(kind):
        program = [sys.executable, "-c", FIRST_TURN, kind]
        answer, seconds = subprocess.check_output(program, text=True).split()
        same(answer, "6")
        return float(seconds)

    kinds = {
        "the request alone": "nothing",
        "and a pandas snippet": "pandas",
        "pandas allowed, no snippet": "unused",
    }
    contenders = {name: partial(seconds_for, kind) for name, kind in kinds.items()}
    samples = await race(contenders, rounds=3, unit="s")
    target = round(samples["the request alone"].median + 0.1, 3)
    report(
        "A process's first turn, with a request of 2 s",
        samples,
        at_most=dict.fromkeys(list(kinds)[1:], target),
    )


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
