"""Measures runs that follow each other at once, in a sandbox that holds data."""

import itertools
import pickle
from contextlib import AsyncExitStack
from functools import partial

from sandbox import Sandbox
from tests.benchmarks.harness import benchmark, race, report, same, timed
from tests.benchmarks.sandboxes import LANGUAGES
from tests.processes import SPIN
from tests.recording import UNREPLAYABLE

SIZES = (20_000, 200_000)
CHANGE = {"lua": "rows[8].score = {}", "python": "rows[7]['score'] = {}"}
numbers = itertools.count()


def rows_of(size):
    return [{"id": i, "team": f"t{i % 50}", "score": i * 7 % 101} for i in range(size)]


async def holding(stack, language, rows):
    box = await stack.enter_async_context(Sandbox(language))
    await box.run("", inputs={"rows": rows})
    await box.run(UNREPLAYABLE[language])
    # Rows that were too many to be saved would cost nothing, and this kill would lose them.
    same((await box.run(SPIN[language], timeout=0.01)).lost, [])
    await box.run("")
    return box


async def run_many(box, code, count):
    """Each run waits for the save of the one before it, so the last of these waits for them all."""
    for _ in range(count):
        same((await box.run(code.format(next(numbers)))).error, None)
    await box.run("")


@benchmark
async def beside_data():
    for language in LANGUAGES:
        async with AsyncExitStack() as stack:
            boxes = {"empty": await stack.enter_async_context(Sandbox(language))}
            for size in SIZES:
                boxes[f"{size:,} rows"] = await holding(stack, language, rows_of(size))
            contenders = {
                name: timed(partial(run_many, box, "x = {}", 100), per=100)
                for name, box in boxes.items()
            }
            samples = await race(contenders, rounds=30)
        times = dict.fromkeys(list(boxes)[1:], 1.5)
        report(f"`x = 1` in {language}, back to back", samples, times=times, of="empty")


@benchmark
async def changing_a_row():
    for size in SIZES:
        rows = rows_of(size)

        async def dump(rows=rows):
            for _ in range(5):
                pickle.dumps(rows)

        async with AsyncExitStack() as stack:
            contenders = {"pickle.dumps": timed(dump, per=5)}
            for language in LANGUAGES:
                box = await holding(stack, language, rows)
                contenders[language] = timed(partial(run_many, box, CHANGE[language], 5), per=5)
            samples = await race(contenders, rounds=15)
        title = f"Changing one of {size:,} rows, back to back"
        report(title, samples, times={"python": 3, "lua": 5.5}, of="pickle.dumps")
