"""What a store adds to many turns and to many calls. PostgreSQL runs here, on the same cores."""

from contextlib import AsyncExitStack
from functools import partial

import anyio

from orchestrator import Orchestrator
from orchestrator.testing import code
from tests.agents import agent
from tests.benchmarks.deployed import stores
from tests.benchmarks.harness import benchmark, race, report, same, timed

LATENCY = 0.2


async def double(n: int) -> int:
    return 2 * n


async def reply(request):
    await anyio.sleep(LATENCY)
    if request.last.startswith("Value"):
        return request.last
    return code("local sum = 0; for n = 1, 5 do sum = sum + double(n) end; return sum")


Summer = agent("Summer", reply, repeat=True, tools=[double])


async def turns_at_once(orc, count):
    async def turn():
        same((await orc.execute(Summer, "Add up.")).value, "Value: 30")

    async with anyio.create_task_group() as tasks:
        for _ in range(count):
            tasks.start_soon(turn)


async def calls_at_once(orc, count):
    script = f"t = {{}}; for n = 1, {count} do t[n] = n end; return parallel_map(double, t)"
    same((await orc.eval(Summer, script)).value, list(range(2, 2 * count + 1, 2)))


async def calls_in_a_row(orc, count):
    script = f"local sum = 0; for n = 1, {count} do sum = sum + double(n) end; return sum"
    same((await orc.eval(Summer, script)).value, count * (count + 1))


async def against_memory(title, work, sizes, targets):
    """`sizes` maps each size to its number of rounds."""
    with stores() as urls:
        async with AsyncExitStack() as stack:
            orchestrators = {
                name: await stack.enter_async_context(Orchestrator(store=url))
                for name, url in {"in memory": None, **urls}.items()
            }
            for size, rounds in sizes.items():
                each = {n: timed(partial(work, orc, size)) for n, orc in orchestrators.items()}
                samples = await race(each, rounds=rounds)
                report(f"{size:,} {title}", samples, times=targets, of="in memory")


@benchmark
async def stored_turns():
    title = "turns at once, each of two 0.2 s requests and five calls"
    await against_memory(title, turns_at_once, {200: 5, 2000: 2}, {"SQLite": 1.5, "PostgreSQL": 2})


@benchmark
async def stored_calls():
    sizes, targets = {300: 7, 3000: 3}, {"SQLite": 2, "PostgreSQL": 3}
    await against_memory("calls under parallel_map", calls_at_once, sizes, targets)
    await against_memory("calls in a row", calls_in_a_row, sizes, None)
