"""Measures runs that follow each other at once, in a sandbox that holds data."""

import itertools
import pickle
import time
from contextlib import AsyncExitStack
from functools import partial

from sandbox import Sandbox
from tests.benchmarks.harness import benchmark, race, report, same, timed
from tests.benchmarks.sandboxes import LANGUAGES
from tests.processes import SPIN

SIZES = (20_000, 200_000)
SNIPPETS = {
    "`x = 1`": dict.fromkeys(LANGUAGES, "x = {}"),
    "a call to a library": {"lua": "x = json.encode({})", "python": "import json; json.dumps({})"},
    "changing a row": {"lua": "rows[8].score = {}", "python": "rows[7]['score'] = {}"},
}
numbers = itertools.count()


def rows_of(size):
    return [{"id": i, "team": f"t{i % 50}", "score": i * 7 % 101} for i in range(size)]


async def holding(stack, language, rows):
    box = await stack.enter_async_context(Sandbox(language))
    await box.run("", inputs={"rows": rows})
    # Rows that were too many to be saved would cost nothing, and this kill would lose them.
    same((await box.run(SPIN[language], timeout=0.01)).lost, [])
    await box.run("")
    return box


async def run_many(box, code, count):
    """Each run waits for the save of the one before it, so the extra one waits for them all."""
    for _ in range(count):
        same((await box.run(code.format(next(numbers)))).error, None)
    await box.run("")


@benchmark
async def beside_data():
    for size, (name, code) in itertools.product(SIZES, SNIPPETS.items()):
        rows = rows_of(size)

        async def dump(rows=rows):
            for _ in range(10):
                pickle.dumps(rows)

        async with AsyncExitStack() as stack:
            contenders = {"pickle.dumps": timed(dump, per=10)}
            for language in LANGUAGES:
                box = await holding(stack, language, rows)
                contenders[language] = timed(partial(run_many, box, code[language], 9), per=10)
            samples = await race(contenders, rounds=15)
        title = f"Runs of {name} beside {size:,} rows, back to back"
        report(title, samples, times={"python": 2, "lua": 6}, of="pickle.dumps")


@benchmark
async def restoring():
    async def restore(language, state):
        async with Sandbox(language, state=state) as box:
            started = time.perf_counter()
            same((await box.run("rows[1].id" if language == "lua" else "rows[0]['id']")).value, 0)
            return 1000 * (time.perf_counter() - started)

    for size in SIZES:
        contenders = {}
        for language in LANGUAGES:
            async with AsyncExitStack() as stack:
                state = await (await holding(stack, language, rows_of(size))).dump()
            contenders[language] = partial(restore, language, state)
        report(f"Restoring {size:,} rows in a new guest", await race(contenders, rounds=9))
