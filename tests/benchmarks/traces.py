"""Measures the standalone page of a large trace, in Chromium."""

import shutil
import tempfile
import time
from pathlib import Path

import anyio
import pytest

from orchestrator import Orchestrator
from orchestrator._display.html import fragment, page
from orchestrator.testing import code
from tests.agents import agent
from tests.benchmarks.harness import benchmark, race, report, same, timed
from tests.browser import _FLAGS

PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


async def look_up(store: int, day: int):
    if (store, day) == (58, 400):
        raise LookupError("the till did not answer")
    return f"Store {store} sold {store * day} bolts and {store + day} nuts on day {day}. " * 3


async def large_trace():
    """Run 100 agents that each make 500 calls. No two calls have the same result."""
    checker = agent(
        "Checker",
        lambda request: code(f"for d = 1, 500 do pcall(look_up, {request.last}, d) end finish(1)"),
        tools=[look_up],
        sandbox_timeout=600,
    )
    script = "t = {}; for i = 1, 100 do t[i] = {Checker, tostring(i)} end; AgentTool.gather(t)"
    async with Orchestrator() as orc:
        return (await orc.eval(agent(agents=[checker]), script, sandbox_timeout=600)).trace


@benchmark
async def trace_page():
    api = pytest.importorskip("playwright.async_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    trace = await large_trace()
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "trace.html")
        file.write_text(page(trace))
        async with api.async_playwright() as playwright:
            browser = await playwright.chromium.launch(executable_path=chromium, args=_FLAGS)

            def in_a_new_tab(act=None):
                async def contender():
                    tab = await browser.new_page()
                    started = time.perf_counter()
                    await tab.goto(file.as_uri())
                    await tab.evaluate(PAINTED)
                    if act:
                        started = time.perf_counter()
                        await act(tab)
                        await tab.evaluate(PAINTED)
                    elapsed = time.perf_counter() - started
                    same(await tab.locator("#tree summary").count() > 3, True)
                    await tab.close()
                    return 1000 * elapsed

                return contender

            contenders = {
                "open": in_a_new_tab(),
                "search": in_a_new_tab(lambda tab: tab.fill("#search", "on day 499")),
                "expand all": in_a_new_tab(lambda tab: tab.click("#expand")),
                "write the page": timed(lambda: anyio.to_thread.run_sync(page, trace)),
                "write the fragment": timed(lambda: anyio.to_thread.run_sync(fragment, trace)),
            }
            samples = await race(contenders, rounds=5)
        nodes, size = sum(1 for _ in trace.walk()), file.stat().st_size / 1e6
    report(
        f"A trace of {nodes:,} nodes, as a page of {size:.0f} MB", samples, at_most={"open": 2000}
    )
