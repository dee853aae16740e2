import base64
from html.parser import HTMLParser

import orchestrator
from orchestrator.testing import code
from sandbox import Image
from tests.agents import Echo, agent
from tests.images import MB, png

HOSTILE = "</pre></style><script>alert(1)</script><img src=x onerror='a'>\" onclick=\"b"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_all_text_from_models_snippets_and_tools_is_escaped():
    def tool(text):
        raise ValueError(text)

    snippet = f"local s = [[{HOSTILE}]]; print(s, '\\27'); AgentTool.call(Echo, s); tool(s)"
    Lead = agent(HOSTILE, code(snippet), HOSTILE, tools=[tool], agents=[Echo])
    page = Page(orchestrator.run(Lead, HOSTILE)._repr_html_())
    assert set(page.tags) == {"div", "style", "details", "summary", "span", "i", "pre"}
    assert page.attributes == {"class", "open", "style"}
    assert page.text.count(HOSTILE) > 10 and snippet in page.text and "\x1b" not in page.text


def test_a_thousand_nodes_are_all_there_and_start_closed():
    script = "t = {}; for i = 1, 1000 do t[i] = {Echo, i} end; finish(#AgentTool.gather(t))"
    html = orchestrator.run(agent("Lead", code(script), agents=[Echo]), "go")._repr_html_()
    assert Page(html).tags.count("details") == 1003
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
    assert html.count('<span class="state">waiting</span>') == 3
    assert "problem" not in html and ">error<" not in html and "script" not in Page(html).tags
