from html.parser import HTMLParser

import orchestrator
from orchestrator.testing import code
from tests.agents import Echo, agent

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
