"""Compares the sandbox alone with pydantic-monty, smolagents and plain CPython."""

import itertools
import os
from contextlib import AsyncExitStack, suppress
from functools import partial

import anyio
import psutil
from pydantic_monty import AsyncMonty

from sandbox import Limits, Sandbox
from tests.benchmarks.harness import benchmark, race, report, same, timed

LANGUAGES = ("lua", "python")
ROWS = """
rows = [{"id": i, "team": f"t{i % 50}", "score": i * 7 % 101} for i in range(20000)]
groups = {}
for row in rows:
    groups.setdefault(row["team"], []).append(row["score"])
sum(max(scores) for scores in groups.values())
"""
METHODS = """
class Counter:
    def __init__(self):
        self.total = 0
    def add(self, word):
        self.total = self.total + len(word.strip().lower().replace("a", "bb"))
counter = Counter()
for i in range(50000):
    counter.add(" Banana ")
counter.total
"""


async def echo(value):
    return value


async def value_of(box, code):
    return (await box.run(code)).value


async def live(stack, **functions):
    """For each contender, a function that runs code in a live sandbox and gives its value."""
    pool = await stack.enter_async_context(AsyncMonty())
    session = await stack.enter_async_context(pool.checkout(limits={"max_suspensions": 10**9}))
    runners = {"monty": partial(session.feed_run, external_lookup=functions or None)}
    for language in LANGUAGES:
        box = await stack.enter_async_context(Sandbox(language, functions=functions))
        runners[language] = partial(value_of, box)
    return runners


def pin(processes, core):
    for process in processes:
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            for thread in process.threads():
                os.sched_setaffinity(thread.id, {core})


@benchmark
async def snippet():
    numbers = itertools.count()

    async def trivial(run):
        n = next(numbers)
        same(await run(f"{n} + 1"), n + 1)

    host, cores = psutil.Process(), sorted(os.sched_getaffinity(0))
    places = {
        "on two cores": (cores[-1], {"lua": 0.6, "python": 0.8}),
        "on one core": (cores[0], {"lua": 1.3, "python": 2}),
    }
    if len(cores) == 1:
        del places["on two cores"]
    async with AsyncExitStack() as stack:
        runners = await live(stack)
        contenders = {name: timed(partial(trivial, run)) for name, run in runners.items()}
        await race(contenders, rounds=1, each=100)  # every process and thread now exists
        for place, (guests_core, targets) in places.items():
            pin([host], cores[0])
            pin(host.children(recursive=True), guests_core)
            samples = await race(contenders, rounds=30, each=100)
            report(f"A trivial snippet, pinned {place}", samples, times=targets, of="monty")


@benchmark
async def host_call():
    loops = {
        "monty": "n = 0\nfor i in range(500): n += await echo(i)\nn",
        "python": "n = 0\nfor i in range(500): n += echo(i)\nn",
        "lua": "local n = 0; for i = 0, 499 do n = n + echo(i) end; return n",
    }

    async def calls(name):
        same(await runners[name](loops[name]), sum(range(500)))

    async with AsyncExitStack() as stack:
        runners = await live(stack, echo=echo)
        samples = await race({n: timed(partial(calls, n), per=500) for n in runners}, rounds=20)
    report(
        "A call to an async host function",
        samples,
        times=dict.fromkeys(LANGUAGES, 0.25),
        of="monty",
    )


@benchmark
async def computation():
    from smolagents import LocalPythonExecutor

    async def in_cpython(code):
        *statements, last = code.strip().splitlines()
        exec("\n".join(statements), namespace)
        return eval(last, namespace)

    async def in_smolagents(code):
        executor = LocalPythonExecutor([])
        executor.send_tools({})
        return executor(code).output

    async def compute(run, code, expected):
        same(await run(code), expected)

    for title, code, target in (("20,000 rows", ROWS, 1.1), ("Method calls", METHODS, 1.5)):
        namespace = {}
        expected = await in_cpython(code)
        async with AsyncExitStack() as stack:
            runners = await live(stack) | {"cpython": in_cpython}
            del runners["lua"]
            # The pause stands in for a model's delay, in which the last run's variables are saved.
            contenders = {
                name: timed(partial(compute, run, code, expected), pause=0.15)
                for name, run in runners.items()
            }
            samples = await race(contenders, rounds=21)
        if code is ROWS:
            slow = timed(partial(compute, in_smolagents, code, expected))
            samples |= await race({"smolagents": slow}, rounds=2)
        report(title, samples, times={"python": target}, of="cpython")


CONCURRENT_FORMS = {
    "lua parallel_map": "parallel_map(get, ids)",
    "python parallel_map": "parallel_map(get, ids)",
    "python gather of calls": "import asyncio\nawait asyncio.gather(*[get(n) for n in ids])",
    "python gather of coroutines": (
        "import asyncio\nasync def one(n): return await get(n)\n"
        "await asyncio.gather(*map(one, ids))"
    ),
    "python executor": (
        "from concurrent.futures import ThreadPoolExecutor\n"
        "with ThreadPoolExecutor(100) as pool: found = list(pool.map(get, ids))\nfound"
    ),
}


@benchmark
async def concurrent_calls():
    ids = list(range(100))

    async def get(n):
        await anyio.sleep(0.2)
        return n

    async def first_snippet(name):
        limits = Limits(max_concurrent_calls=100)
        async with Sandbox(name.split()[0], functions={"get": get}, limits=limits) as box:
            same((await box.run(CONCURRENT_FORMS[name], inputs={"ids": ids})).value, ids)

    contenders = {name: timed(partial(first_snippet, name)) for name in CONCURRENT_FORMS}
    samples = await race(contenders, rounds=7)
    report("100 calls of 200 ms, in a new sandbox", samples, at_most=dict.fromkeys(samples, 260))
