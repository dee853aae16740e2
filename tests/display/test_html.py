import base64
import re
from html.parser import HTMLParser

import orchestrator
from orchestrator._display.html import fragment
from orchestrator.testing import code
from sandbox import Image
from sandbox.embedding import cut
from tests.agents import Broken, Echo, agent
from tests.display.audit import PRICES
from tests.images import MB, png

HOSTILE = "</pre></style><script>alert(1)</script><img src=x onerror='a'>\" onclick=\"b"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.links = []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)
        self.links += [value for name, value in attributes if name == "href"]

    def handle_data(self, data):
        self.text += data


def test_all_text_from_models_snippets_and_tools_is_escaped():
    def tool(text):
        raise ValueError(text)

    snippet = f"local s = [[{HOSTILE}]]; print(s, '\\27'); AgentTool.call(Echo, s); tool(s)"
    Lead = agent(HOSTILE, code(snippet), HOSTILE, tools=[tool], agents=[Echo])
    page = Page(orchestrator.run(Lead, HOSTILE)._repr_html_())
    tree = {"div", "style", "details", "summary", "blockquote", "span", "i", "b", "small", "pre"}
    assert set(page.tags) == tree | {"mark", "ul", "li", "a", "samp", "template"}
    assert page.attributes == {"class", "open", "style", "id", "name", "href", "data-node"}
    assert all(re.fullmatch(r"#orc-\w+-\d+", link) for link in page.links)
    assert page.text.count(HOSTILE) > 10 and snippet in page.text and "\x1b" not in page.text


def test_a_thousand_nodes_are_all_there_and_start_closed():
    script = "t = {}; for i = 1, 1000 do t[i] = {Echo, i} end; finish(#AgentTool.gather(t))"
    html = orchestrator.run(agent("Lead", code(script), agents=[Echo]), "go")._repr_html_()
    assert Page(html).tags.count("details") == 1003 + 1 and "1,000 agent calls succeeded" in html
    assert html.count(" open>") == 2 and len(html) < 1_000_000


def test_an_image_is_embedded_as_data_and_only_under_a_known_type():
    data = png() + HOSTILE.encode()

    def tool():
        return data

    lead = agent("Lead", code("show(tool())"), "done", tools=[tool])
    outcome = orchestrator.run(lead, "go")
    outcome.trace.children[1].images += [Image(b"<svg/>", "image/svg+xml"), Image(data, HOSTILE)]
    html = outcome._repr_html_()
    assert f'<img src="data:image/png;base64,{base64.b64encode(data).decode()}"' in html
    assert Page(html).tags.count("img") == 1 and "[2 not shown]" in html and HOSTILE not in html


def test_a_page_holds_at_most_20_mb_of_images():
    lead = agent("Lead", *[code(f"show(png(0, {5 * MB}))")] * 5, "done", tools=[png])
    html = orchestrator.run(lead, "go")._repr_html_()
    assert html.count("<img ") == 4 and "[1 not shown]" in html


def test_a_pause_is_shown_as_waiting_and_not_as_a_failure():
    def wire(to):
        pass

    lead = agent("Lead", code(f"wire([[{HOSTILE}]])"), tools=[orchestrator.needs_approval(wire)])
    html = orchestrator.run(lead, "go")._repr_html_().partition("</style>")[2]
    for kind in ("agent", "snippet", "tool"):
        assert f'<details class="{kind} waiting" open>' in html
    assert html.count('<mark class="state">waiting</mark>') == 3
    assert "problem" not in html and ">error<" not in html and "script" not in Page(html).tags
    assert "No failures" in html and "1 waiting" in html and "inside" not in html


def text_of(html):
    return Page(html.partition("</style>")[2]).text


def test_a_flood_of_one_failure_is_folded_and_hides_no_other():
    async def fetch(number: int):
        raise LookupError(f"no page {number}")

    script = "for i = 1, 2500 do pcall(fetch, i) end; AgentTool.call(Broken, 'sums'); finish(1)"
    trace = orchestrator.run(
        agent("Lead", code(script), tools=[fetch], agents=[Broken]), "go"
    ).trace
    for html, most in ((fragment(trace), 2010), (fragment(trace, live=True), 70)):
        summary, _, tree = html.partition('<details class="agent ok"')
        assert "2,501 failures" in summary and "2,500 times" in summary
        assert "cannot do sums" in summary and '<details class="agent error"' in tree
        folded = re.findall(r"not shown here, with ([\d,]+) failures", Page(tree).text)
        shown = tree.count('<details class="tool error"')
        assert shown + sum(int(n.replace(",", "")) for n in folded) == 2500 and shown < most


def test_failures_that_the_trace_only_counted_are_in_the_summary():
    async def fetch(number: int):
        raise LookupError(f"no page {number}")

    lead = agent("Lead", code("for i = 1, 900 do pcall(fetch, i) end; finish(1)"), tools=[fetch])
    trace = orchestrator.run(lead, "go", max_tree_memory=MB).trace
    [counted] = trace.children[1].omitted_failures
    shown = text_of(fragment(trace))
    assert shown.startswith("900 failures") and "900 failures inside" in shown
    assert f"{counted['count']} more times, counted and not kept" in shown


def test_agents_are_ranked_by_what_they_spent_themselves():
    big, small = agent("Big", "Done.", tokens=(500, 0)), agent("Small", "Done.", tokens=(20, 0))
    script = "AgentTool.gather{{Small, 'a'}, {Big, 'b'}}; finish(1)"
    lead = agent("Lead", code(script), agents=[big, small], tokens=(100, 0))
    trace = orchestrator.run(lead, "go", budget=PRICES).trace
    # The times are set here, so that the machine's load cannot change the order.
    first, second = trace.children[1].children
    for node, times in ((trace, (1, 11)), (first, (2, 9)), (second, (5, 10))):
        node.started, node.ended = times
    costliest, slowest = text_of(fragment(trace)).split("not counting their sub-agents")[1:]
    assert re.findall(r"([A-Z]\w+) \S+: (\d+) tokens", costliest) == [
        ("Big", "500"),
        ("Lead", "100"),
        ("Small", "20"),
    ]
    assert re.findall(r"([A-Z]\w+) \S+: ([\d.]+) s", slowest) == [
        ("Small", "7.0"),
        ("Big", "5.0"),
        ("Lead", "2.0"),
    ]


def test_the_failing_line_is_marked_after_blank_lines_and_long_strings(language, pick):
    script = pick("\n\ns = [[a\nb]]\nerror('no')\nx = 1", "\n\ns = '''a\nb'''\n1 / 0\nx = 1")
    html = orchestrator.run(
        agent("Lead", code(script), "Done.", language=language), "go"
    )._repr_html_()
    [marked] = re.findall("<mark>(.*?)</mark>", html)
    assert Page(marked).text.startswith(pick("error('no')", "1 / 0"))


def test_no_line_is_marked_in_the_part_of_long_code_that_comes_after_its_cut():
    script = "x = 1\n" * 2000 + "error('no')\n" + "x = 2\n" * 2000
    outcome = orchestrator.run(agent("Lead", code(script), "Done."), "go")
    snippet = outcome.trace.children[1]
    assert snippet.details["line"] == 2001
    assert "<mark>" in outcome._repr_html_()
    snippet.input = cut(snippet.input, 20_000)  # as a trace that is short of memory does
    assert "<mark>" not in outcome._repr_html_()
