"""The standalone page and the notebook's fragment, as a person sees them in Chromium."""

import re
from itertools import pairwise

import pytest

import orchestrator
from orchestrator import needs_approval
from orchestrator._display import html
from orchestrator.testing import code
from tests.agents import Echo, agent
from tests.browser import expect
from tests.display import audit
from tests.display.test_html import HOSTILE

# These are the colours of JupyterLab's two themes. They do not follow the system's theme.
NOTEBOOK = {"light": "color:rgba(0,0,0,.87);background:#fff", "dark": "color:#fff;background:#111"}
CONTRASTS = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  function luminance(layers) {
    for (const colour of ["#fff", ...layers]) {
      canvas.fillStyle = colour;
      canvas.fillRect(0, 0, 1, 1);
    }
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data]
      .map((c) => c / 255).map((c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  }
  const hasText = (e) => [...e.childNodes].some((n) => n.nodeType === 3 && n.data.trim());
  return [...document.querySelectorAll(".orc *")]
    .filter((e) => hasText(e) && e.checkVisibility())
    .map((e) => {
      const layers = [];
      for (let a = e; a; a = a.parentElement) layers.unshift(getComputedStyle(a).backgroundColor);
      const [x, y] = [luminance(layers), luminance([...layers, getComputedStyle(e).color])];
      return [Math.max(x / y, y / x), e.className, e.textContent.slice(0, 40)];
    });
}"""
OPEN_ALL = "document.querySelectorAll('details').forEach((each) => (each.open = true))"
SCROLLS_SIDEWAYS = "document.documentElement.scrollWidth > innerWidth"


@pytest.fixture(scope="module")
def large():
    return audit.audit().trace


@pytest.fixture(scope="module")
def small():
    return audit.quarter("show(chart()); exchange_rate() -- a comment\n").trace


@pytest.fixture
async def visit(browser, tmp_path):
    """Open some HTML as a file. The test fails if that fetches anything or raises an error."""
    problems = []

    async def visit(content, *, width=1100, theme="light"):
        file = tmp_path / "trace.html"
        file.write_text(content)
        page = await browser.new_page(viewport={"width": width, "height": 800}, color_scheme=theme)
        page.on("request", lambda r: r.url == file.as_uri() or problems.append(r.url))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: problems.append(message.text))
        await page.goto(file.as_uri())
        return page

    yield visit
    assert problems == []


def in_a_notebook(fragment, theme="light"):
    return f'<!doctype html><meta charset="utf-8"><body style="{NOTEBOOK[theme]}">{fragment}'


def heading(page, kind, words):
    return page.locator(f"details.{kind} > summary", has_text=words)


def page_of(trace, theme="light"):
    return html.page(trace)


def fragment_of(trace, theme="light"):
    return in_a_notebook(html.fragment(trace), theme)


both = pytest.mark.parametrize("display", [page_of, fragment_of])


@both
async def test_three_failures_among_6000_calls_come_first_with_a_way_to_each(visit, large, display):
    assert sum(1 for _ in large.walk()) > 6000
    page = await visit(display(large))
    overview = page.locator(".overview")
    await expect(overview).to_contain_text("108 finished, 3 failed")
    for store in audit.BROKEN:
        entry = overview.locator("li", has_text=f"the till of store {store} did not answer").first
        await expect(entry).to_be_in_viewport()
        await expect(entry).to_contain_text(f"in Lead \u201cregion {store // 10}\u201d")
    marked = page.locator("details.agent > summary:has(.below) .brief")
    await expect(marked).to_have_text(
        [large.input, "region 1", "store 17", "region 5", "store 58", "region 9", "store 93"]
    )
    await expect(heading(page, "fold", "41 tool calls succeeded")).to_have_count(3)
    await heading(page, "agent", "region 9").click()
    call = heading(page, "tool", "[93, 41]")
    await expect(call).to_be_hidden()
    await overview.locator("a", has_text="tool sales").last.click()
    await expect(call).to_be_in_viewport()


@both
async def test_a_row_has_its_picture_its_cost_its_failing_line_and_its_origin(
    visit, small, display
):
    page = await visit(display(small))
    await expect(page.locator("img")).to_have_js_property("naturalWidth", 120)
    await expect(heading(page, "tool", "exchange_rate")).to_contain_text("$0.0500")
    await expect(page.locator("pre > mark")).to_have_text(
        "rows = totals('west') \u2190 line 1 failed"
    )
    line = audit.totals.__code__.co_firstlineno + 2
    raised = page.locator(".row", has_text="raised")
    await expect(raised).to_contain_text(f"ConnectionError at {audit.__file__}:{line}, in totals")


@both
async def test_a_bar_has_its_place_on_the_timeline(visit, display):
    trace = orchestrator.run(agent("Lead", "Done."), "go").trace
    [request] = trace.children
    trace.started, request.started, request.ended, trace.ended = 100, 102, 106, 108
    track = (await visit(display(trace))).locator("details.model .track")
    whole, bar = await track.bounding_box(), await track.locator("i").bounding_box()
    shares = [(bar["x"] - whole["x"]) / whole["width"], bar["width"] / whole["width"]]
    assert shares == pytest.approx([0.25, 0.5], abs=0.01)


@both
@pytest.mark.parametrize("theme", ["light", "dark"])
async def test_all_text_has_a_contrast_of_4_5(visit, small, display, theme):
    def wire():
        pass

    lead = agent(
        "Lead", code("x = 1 + #'a' .. nope() -- why"), code("wire()"), tools=[needs_approval(wire)]
    )
    paused = orchestrator.run(lead, "go").trace
    paused.details["waits"] = [{"limit": "max_requests", "started": 0, "seconds": 1}]
    contrasts = []
    for trace in (small, paused):
        page = await visit(display(trace, theme), theme=theme)
        await (page.click("#expand") if display is page_of else page.evaluate(OPEN_ALL))
        contrasts += await page.evaluate(CONTRASTS)
    assert {"brief", "below", "state", "figure wait", "where", "c1"} <= {c[1] for c in contrasts}
    assert [each for each in contrasts if each[0] < 4.5] == []


@both
@pytest.mark.parametrize("width", [600, 380])
async def test_in_a_narrow_window_the_timeline_gives_way_to_the_task(visit, large, display, width):
    page = await visit(display(large))
    deepest = heading(page, "tool", "[17, 41]")
    await expect(deepest.locator(".track")).to_be_visible()
    await page.set_viewport_size({"width": width, "height": 800})
    await expect(deepest.locator(".track")).to_be_hidden()
    widths = await page.locator(".brief").evaluate_all(
        "all => all.filter(e => e.checkVisibility()).map(e => e.offsetWidth)"
    )
    assert min(widths) > 100 and not await page.evaluate(SCROLLS_SIDEWAYS)


@pytest.mark.parametrize(
    "attributes", ["id|name", "id|name|style|class"], ids=["untrusted", "bare tags"]
)
async def test_the_fragment_is_readable_and_nested_with_no_style_sheet(visit, small, attributes):
    stripped = re.sub(r"<style>.*</style>", "", html.fragment(small), flags=re.DOTALL)
    page = await visit(in_a_notebook(re.sub(rf' ({attributes})="[^"]*"', "", stripped)))
    rows = await page.locator("summary:visible").evaluate_all(
        "all => all.map(e => [e.innerText, e.getBoundingClientRect().left])"
    )
    expected = [
        r"agent Manager 2 failures inside · What did we .* · 5,480 tokens, \$0.0734 · [\d.]+ m?s",
        r"snippet lua 2 failures inside · show.* · [\d.]+ m?s",
        r"agent Analyst 2 failures inside · west · 900 tokens, \$0.0039 · [\d.]+ m?s",
        r"snippet python runtime 1 failure inside · rows = .*",
        r'tool totals failed · \["west"\] · [\d.]+ m?s',
    ]
    lefts = [next(x for text, x in rows if re.fullmatch(each, text)) for each in expected]
    assert all(inner > outer + 10 for outer, inner in pairwise(lefts))
    assert not await page.evaluate(SCROLLS_SIDEWAYS)


async def test_search_finds_what_was_never_drawn_and_clearing_it_restores_the_tree(visit, large):
    page = await visit(html.page(large))
    before = await page.locator("#tree summary").all_inner_texts()
    await page.fill("#search", "[44, 59]")
    await expect(page.locator("#found")).to_have_text("1 match")
    await expect(page.locator("#tree details.tool > summary .hit")).to_be_in_viewport()
    await expect(page.locator("#tree details.agent > summary .brief")).to_have_text(
        [large.input, "region 4", "store 44"]
    )
    await page.fill("#search", "NOWHERE (")
    await expect(page.locator("#found")).to_have_text("0 matches")
    await expect(page.locator("#tree summary")).to_have_count(0)
    await page.fill("#search", "")
    assert await page.locator("#tree summary").all_inner_texts() == before


async def test_the_filter_leaves_failures_and_their_ancestors_until_a_link_needs_more(visit, large):
    page = await visit(html.page(large))
    await page.get_by_label("Only failures").check()
    await expect(page.locator("#found")).to_have_text(f"{len(large.failures())} failures")
    await expect(page.locator("#tree details.error")).to_have_count(len(large.failures()))
    await expect(page.locator("#tree details.ok > summary:not(:has(.below))")).to_have_count(0)
    await page.fill("#search", "TILL OF STORE 58")
    await expect(page.locator("#tree details.tool > summary .brief")).to_have_text(["[58, 41]"])
    await page.locator(".ranks").get_by_role("link", name="region 0").first.click()
    await expect(page.locator(".chosen")).to_contain_text("region 0")
    await expect(page.get_by_label("Only failures")).not_to_be_checked()


async def test_expanding_draws_rows_as_they_come_into_view(visit):
    script = (
        "t = {}; for i = 1, 600 do t[i] = {Echo, 'job ' .. i} end; finish(#AgentTool.gather(t))"
    )
    page = await visit(
        html.page(orchestrator.run(agent("Lead", code(script), agents=[Echo]), "go").trace)
    )
    rows = page.locator("#tree summary")
    await expect(rows).to_have_count(4)
    await page.get_by_role("button", name="Expand all").click()
    assert 100 < await rows.count() < 300
    await page.wait_for_function(
        "() => (scrollTo(0, 1e9), document.querySelectorAll('#tree details[open]').length === 604)"
    )
    await page.get_by_role("button", name="Collapse all").click()
    await expect(rows).to_have_count(3)


async def test_markup_in_a_trace_stays_text_on_the_page(visit):
    def tool(text):
        raise ValueError(text)

    hostile = f"<!--<script></script>{HOSTILE}<a href='http://127.0.0.1:1/'>"
    snippet = f"local s = [[{hostile}]]; print(s); AgentTool.call(Echo, s); tool(s)"
    lead = agent(hostile, code(snippet), hostile, tools=[tool], agents=[Echo])
    page = await visit(html.page(orchestrator.run(lead, hostile).trace))
    await page.click("#expand")
    await page.fill("#search", "<img src=x")
    await expect(page.locator("script")).to_have_count(2)
    await expect(page.locator("img, a:not([href^='#row-']), [onclick]")).to_have_count(0)
    shown = await page.locator("#tree").text_content()
    assert shown.count(hostile) > 8 and snippet in shown and await page.title() == hostile
