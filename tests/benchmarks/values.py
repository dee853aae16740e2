"""Times large values on their way into a sandbox and out of it, at two sizes."""

import time
import tracemalloc
from contextlib import AsyncExitStack
from functools import partial

import anyio
from pydantic_monty import AsyncMonty

from sandbox import Sandbox
from tests.benchmarks.harness import benchmark, race, report, same
from tests.benchmarks.live_data import rows_of
from tests.benchmarks.sandboxes import LANGUAGES

PAUSE = 0.05
"""Stands in for a model's delay."""


def contender(work, expected, clear=None):
    """Time `work`, and check its answer. `clear` first drops what the last round has left."""

    async def once():
        if clear:
            await clear()
        await anyio.sleep(PAUSE)
        started = time.perf_counter()
        answer = await work()
        milliseconds = 1000 * (time.perf_counter() - started)
        same(answer, expected)
        return milliseconds

    return once


def in_sandbox(box, code, value, expected):
    """A contender that gives `value` to `code` as `x`."""

    async def work():
        return (await box.run(code, inputs={"x": value})).value

    return contender(work, expected, clear=partial(box.run, "", inputs={"x": None}))


async def megabytes_taken(box, code, value):
    """What one run in a new sandbox adds to the peak memory of the host, and of the guest."""
    before = (await box.run("1")).peak_memory
    tracemalloc.start()
    after = (await box.run(code, inputs={"x": value})).peak_memory
    _, host = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return {"host": host / 1e6, "guest": (after - before) / 1e6}


async def at_two_sizes(measure, size):
    """`measure` gives the samples for a size, and the memory that each sandbox has taken."""
    small, small_memory = await measure(size, rounds=21)
    large, large_memory = await measure(10 * size, rounds=5)
    print("\nTen times the size")
    for name, memory in large_memory.items():
        growth = ", ".join(
            f"{side} {small_memory[name][side]:.1f} to {memory[side]:.1f} MB" for side in memory
        )
        print(f"  {name:28}{large[name].median / small[name].median:.1f}x the time; {growth}")


@benchmark
async def rows_in_and_out():
    async def measure(count, rounds):
        rows = rows_of(count)
        memory = {}
        async with AsyncExitStack() as stack:
            pool = await stack.enter_async_context(AsyncMonty())
            run = (await stack.enter_async_context(pool.checkout())).feed_run
            work, clear = (partial(run, "x", inputs={"x": value}) for value in (rows, None))
            contenders = {"monty": contender(work, rows, clear)}
            for language in LANGUAGES:
                box = await stack.enter_async_context(Sandbox(language))
                memory[language] = await megabytes_taken(box, "x", rows)
                contenders[language] = in_sandbox(box, "x", rows, rows)
            samples = await race(contenders, rounds=rounds)
        targets = dict.fromkeys(LANGUAGES, 0.5)
        report(f"{count:,} rows in and out", samples, times=targets, of="monty")
        return samples, memory

    await at_two_sizes(measure, 20_000)


@benchmark
async def dataframe_in():
    import numpy as np
    import pandas as pd
    import pyarrow as pa

    async def through_arrow(frame):
        table, sink = pa.Table.from_pandas(frame), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        x = pa.ipc.open_stream(sink.getvalue()).read_all().to_pandas()
        return [*x.shape, x["team"].iloc[-1]]

    async def measure(count, rounds):
        ids = np.arange(count)
        teams = [f"t{i % 50}" for i in range(count)]
        frame = pd.DataFrame({"id": ids, "team": teams, "score": ids * 7 % 101, "share": ids / 7})
        code, expected = "[*x.shape, x['team'].iloc[-1]]", [count, 4, teams[-1]]
        async with Sandbox("python", dataframes=True) as box:
            await box.run(code, inputs={"x": frame.head()})  # this loads the code for DataFrames
            memory = {"python": await megabytes_taken(box, code, frame)}
            contenders = {
                "arrow": contender(partial(through_arrow, frame), expected),
                "python": in_sandbox(box, code, frame, expected),
            }
            samples = await race(contenders, rounds=rounds)
        title = f"A DataFrame of {count:,} by 4 into a sandbox"
        report(title, samples, times={"python": 10}, of="arrow")
        return samples, memory

    await at_two_sizes(measure, 150_000)
