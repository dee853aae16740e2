"""The memory that the other benchmarks' work takes, at its first size and at ten times that.

The host's figure is the peak that `tracemalloc` finds. A guest's is its peak resident size, which
includes what it shares with its fork server.
"""

import re
import tracemalloc
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

from orchestrator import Orchestrator
from orchestrator.events import Ended
from sandbox import Sandbox
from tests.benchmarks import everyday_code, stored_turns, turns
from tests.benchmarks.deployed import stores
from tests.benchmarks.harness import benchmark, same
from tests.processes import guests


def peak_of(guest):
    return 1024 * int(
        re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{guest.pid}/status").read_text())[1]
    )


async def print_growth(title, size, work):
    """`work` takes a size, and returns its guest's peak if it has only one guest."""
    await work(size)
    hosts, guests = [], []
    for each in size, 10 * size:
        tracemalloc.start()
        guests.append(await work(each))
        hosts.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    figures = [
        f"{name} {small / 1e6:.1f} and {large / 1e6:.1f} MB"
        for name, (small, large) in {"host": hosts, "guest": guests}.items()
        if small
    ]
    print(f"  {title:62}{', '.join(figures)}", flush=True)


async def of_turns():
    peaks = []

    def note_peak(event):
        if isinstance(event, Ended) and event.node.kind == "snippet":
            peaks.extend(map(peak_of, guests()))

    async def take_turn(language, work, size):
        peaks.clear()
        await turns.ours(orc, language, work, size, turns=1)()
        return max(peaks)

    async with Orchestrator(on_event=note_peak) as orc:
        for work in turns.WORK.values():
            work.answer(10 * work.size)  # so that making the tool's data is left out
            for language in turns.LANGUAGES:
                title = f"{work.title}, {language}"
                await print_growth(title, work.size, partial(take_turn, language, work))


async def of_stores():
    with stores() as urls:
        async with AsyncExitStack() as stack:
            for name, url in {"in memory": None, **urls}.items():
                orc = await stack.enter_async_context(Orchestrator(store=url))
                for work, size in (
                    (stored_turns.turns_at_once, 200),
                    (stored_turns.calls_at_once, 300),
                    (stored_turns.calls_in_a_row, 300),
                ):
                    await print_growth(f"{work.__name__}, {name}", size, partial(work, orc))


async def of_snippets():
    async def run(language, code, size):
        async with Sandbox(language, files={} if "open(" in code else None) as box:
            result = await box.run(code, inputs={"n": size})
        same(result.error, None)
        return result.peak_memory

    for title, code, size in (
        ("printing", everyday_code.PRINTING, 50_000),
        ("time.time()", everyday_code.CLOCK, 100_000),
        ("flushed writes", everyday_code.WRITING, 20_000),
    ):
        await print_growth(title, size, partial(run, "python", code))
    for title, (code, size) in everyday_code.TRAVERSALS.items():
        await print_growth(title.format(size), size, partial(run, "lua", code))


@benchmark
async def memory_growth():
    print("\nPeak memory, at the first size and at ten times that")
    await of_turns()
    await of_snippets()
    await of_stores()
