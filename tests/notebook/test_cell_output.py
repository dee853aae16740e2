"""What a cell shows: printed text, an agent's words, tables, pictures and files."""

import base64
from html.parser import HTMLParser
from urllib.parse import unquote

import pytest

from orchestrator._notebook.magics import bundles
from sandbox import Media
from tests.notebook import shared_kernel

kernel = shared_kernel.kernel

MARKUP = '<img src="x.png" onerror="run()"><script>run()</script> ![a](x.png) $x$ \x1b[2J'
GATE = """
gate = anyio.Path("gate")
async def wait():
    while not await gate.exists():
        await anyio.sleep(0.01)
    await gate.unlink()
"""
STREAMING = """
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.exceptions import ModelHTTPError
def streaming(words):
    config = Config(model=FunctionModel(stream_function=words), language=None)
    return type("Writer", (Agent,), {"__doc__": "Writes.", "config": config})
"""


class Markup(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        assert not any(name == "src" or name.startswith("on") for name, _ in attributes)
        if tag == "a":
            self.links.append(dict(attributes))

    def handle_data(self, data):
        self.text += data


def pictures(kernel):
    return [base64.b64decode(data["image/png"]) for data in kernel.displayed if "image/png" in data]


def links(kernel):
    [saved] = [data for data in kernel.displayed if data["text/plain"].startswith("Saved")]
    return Markup(saved["text/html"]).links


@pytest.mark.parametrize("magic", ["%%lua --agent A", "%%pysandbox --agent A", "%%agent A"])
def test_output_appears_as_it_is_printed(kernel, magic):
    kernel.run(f"{GATE}\nA = agent(lambda request: code(request.task), tools=[wait])")
    request = kernel.start(f"{magic} --reset\nprint('before')\nwait()\nprint('after')\nfinish(1)")
    assert kernel.wait_for(request, lambda content: "text" in content)["text"] == "before\n"
    (kernel.folder / "gate").touch()
    kernel.finish(request)
    assert (kernel.printed, kernel.result) == ("after\n", "1")


def test_what_was_printed_before_a_kill_is_shown_once(kernel):
    told = kernel.run("%%lua --timeout 0.3\nprint('so far')\nwhile true do end")
    assert told.startswith("timeout") and kernel.printed == "so far\n"


@pytest.mark.parametrize("lines", [4_500, 200_000])
def test_a_flood_is_sent_in_few_messages_and_keeps_its_start_and_its_end(kernel, lines):
    kernel.run(f"%%lua\nfor n = 1, {lines} do print(('%099d'):format(n)) end")
    shown = kernel.printed.splitlines()
    assert (int(shown[0]), int(shown[-1])) == (1, lines)
    assert len(kernel.printed) < 510_000 and len(kernel.messages) < 200
    if lines == 4_500:
        assert [*map(int, shown)] == [*range(1, lines + 1)]
    else:
        assert "[The middle of this output is left out.]" in shown


def test_a_front_end_that_is_slow_to_write_does_not_stop_the_run(kernel):
    kernel.run("""
import sys
writing, done = threading.Event(), threading.Event()
def slow_flush(flush=sys.stdout.flush):
    writing.set()
    assert done.wait(20)
    flush()
def meanwhile(): return writing.wait(20)
def release(): done.set()
A = agent(tools=[meanwhile, release])
def hold():
    sys.stdout.flush = slow_flush
""")
    # The live tree has its own way of writing, which this does not test.
    kernel.run(
        "from orchestrator._core.tree.listeners import GLOBAL_LISTENERS as trees; trees.clear()"
    )
    cell = "print('held'); local was_held = meanwhile(); release(); return was_held"
    result = kernel.run(f"hold(); get_ipython().run_cell_magic('lua', '--agent A', {cell!r})")
    kernel.run("del sys.stdout.flush\n%reload_ext orchestrator")
    assert result == "True"


def test_an_answer_is_shown_as_it_streams_and_in_the_end_only_as_the_value(kernel):
    words = "async def words(*_):\n yield 'Two '\n await wait()\n yield '<b>lines</b>\\nof it.'"
    kernel.run(f"{GATE}{STREAMING}\n{words}\nWriter = streaming(words)")
    request = kernel.start("%%agent Writer -o answer\ngo")
    first = kernel.wait_for(request, lambda each: each.get("data", {}).get("text/plain") == "Two")
    (kernel.folder / "gate").touch()
    kernel.finish(request)
    updates = [each for _, each in kernel.messages if each.get("transient") == first["transient"]]
    assert updates[-1]["data"]["text/plain"] == ""
    assert Markup(kernel.value["text/html"]).text == "Two <b>lines</b>\nof it."
    assert kernel.run("answer") == repr("Two <b>lines</b>\nof it.")
    assert "text/html" not in kernel.value


def test_the_words_of_a_request_that_failed_are_taken_back(kernel):
    words = """
async def words(*_):
    yield 'A false start'
    await wait()
    raise ModelHTTPError(503, 'function')
"""
    kernel.run(f"{GATE}{STREAMING}{words}\nWriter = streaming(words)")
    request = kernel.start("%%agent Writer --reset\ngo")
    first = kernel.wait_for(
        request, lambda content: content.get("data", {}).get("text/plain") == "A false start"
    )
    (kernel.folder / "gate").touch()
    kernel.finish(request)
    updates = [each for _, each in kernel.messages if each.get("transient") == first["transient"]]
    assert updates[-1]["data"]["text/plain"] == "" and kernel.result.startswith("model_error")


def test_a_models_words_are_text_and_those_before_its_answer_stay(kernel):
    kernel.run(f"A = agent([{MARKUP!r}, code('x = 1')], {MARKUP + '!'!r})")
    kernel.run("%%agent A --reset\ngo")
    shown = MARKUP.replace("\x1b", "\\u001b")
    [words] = [data for data in kernel.displayed if data["text/plain"] == shown]
    for data in (words, kernel.value):
        assert data.keys() == {"text/html", "text/plain"}
        assert Markup(data["text/html"]).tags == {"div", "pre"}
        assert "mathjax_ignore" in data["text/html"]


@pytest.mark.parametrize(
    "value",
    [
        "pd.DataFrame({m: [m]}, index=pd.Index([m], name=m)).rename_axis(columns=m)",
        "pd.DataFrame({(m, m): [[m]]}, index=pd.MultiIndex.from_tuples([(m, m)], names=[m, m]))",
        "pd.Series(pd.Categorical([m]), name=m)",
        "pd.Series([m, '\\ud800'], dtype=object)",
    ],
)
def test_a_table_is_drawn_by_the_host_and_all_in_it_is_text(kernel, value):
    kernel.run(f"%%pysandbox --dataframes\nimport pandas as pd\nm = {MARKUP!r}\n{value}")
    html = kernel.value["text/html"]
    assert Markup(html).tags <= {"div", "style", "table", "thead", "tbody", "tr", "th", "td"}
    assert "<script>run()" in Markup(html).text and "mathjax_ignore" in html
    assert "\x1b" not in html + kernel.value["text/plain"]


def test_a_large_table_shows_its_ends_and_the_value_is_the_whole_frame(kernel):
    kernel.run("f = pd.DataFrame({'n': range(100_000)})")
    kernel.run("%%pysandbox --dataframes -i f\nf")
    text = Markup(kernel.value["text/html"]).text
    assert "99999" in text and "100000 rows" in text and len(text) < 2000
    assert kernel.run("_.equals(f)") == "True"


@pytest.mark.parametrize(
    "code",
    [
        "class Page:\n def _repr_html_(self): return '<script>run()</script>'\nPage()",
        "b'<svg xmlns=\"http://www.w3.org/2000/svg\"><script>run()</script></svg>'",
        "{'media_type': 'image/svg+xml', 'data': b'<svg/>'}",
    ],
)
def test_a_snippet_cannot_choose_html_or_svg_as_its_display(kernel, code):
    kernel.run(f"%%pysandbox\n{code}")
    assert kernel.value.keys() == {"text/plain"}
    assert not any(kind.startswith("image/") for data in kernel.displayed for kind in data)


def test_a_chart_is_shown_even_if_the_cell_then_fails(kernel):
    code = "import matplotlib.pyplot as plt\nplt.plot([1, 2])\nplt.show()\n1 / 0"
    assert "ZeroDivisionError" in kernel.run(f"%%pysandbox --import matplotlib\n{code}")
    [chart] = pictures(kernel)
    assert chart.startswith(b"\x89PNG")


def test_a_chart_after_a_wait_has_nothing_of_the_one_before(kernel):
    draw = "%%pysandbox --import matplotlib {}\nimport matplotlib.pyplot as plt\nplt.plot({});"
    kernel.run(draw.format("--reset", [3, 1]))
    alone = pictures(kernel)
    kernel.run(draw.format("--reset", [1, 2]))
    kernel.wait_until_idle()
    kernel.run(draw.format("", [3, 1]))
    assert pictures(kernel) == alone and len(alone) == 1


@pytest.mark.parametrize(
    ("cell", "shown"),
    [
        ("%%pysandbox\n1 + 1;  # quietly\n", None),
        ("%%pysandbox\n1 + 1  # and then;", "2"),
        ("%%pysandbox\nx = 1; ';'", "';'"),
        ("%%lua\n1 + 1; -- don't show it", None),
        ("%%lua\nreturn 1 + 1;", "2"),
    ],
)
def test_a_trailing_semicolon_hides_the_value(kernel, cell, shown):
    assert kernel.run(cell) == shown


@pytest.mark.parametrize(
    ("cell", "line"),
    [("%%lua\nx = 1\nerror('no')", 3), ("%%pysandbox\n1 / 0", 2), ("\n\n%%pysandbox\nx = = 1", 4)],
)
def test_an_errors_line_is_that_of_the_cell(kernel, cell, line):
    assert f": line {line}: " in kernel.run(cell)


def test_a_carriage_return_is_passed_on_and_other_control_characters_are_not(kernel):
    kernel.run("%%lua\nprint('1\\r2\\27[2J')")
    assert kernel.printed == "1\r2\\u001b[2J\n"


@pytest.mark.parametrize("place", ["", "%%pysandbox\n"], ids=["notebook", "sandbox"])
@pytest.mark.parametrize(
    "option",
    [
        "max_rows', 100",
        "max_columns', 2",
        "max_colwidth', 90",
        "float_format', lambda x: f'<{x:.1f}'",
    ],
)
def test_a_table_follows_pandas_options_as_in_an_ordinary_cell(kernel, place, option):
    setting = f"import pandas as pd\npd.set_option('display.{option})"
    kernel.run("f = pd.DataFrame({'a': [n / 3 for n in range(70)], 'b': 'x' * 80, 'c': 1})")
    kernel.run("f")
    usual = kernel.value["text/html"]
    kernel.run(f"{setting}\nf")
    expected = kernel.value["text/html"]
    kernel.run(f"pd.reset_option('display.{option.split(',')[0]})")
    kernel.run("%%pysandbox --reset -i f\npass")
    kernel.run(place + setting)
    kernel.run("%%pysandbox\nf")
    shown = kernel.value["text/html"]
    kernel.run(f"pd.reset_option('display.{option.split(',')[0]})")
    assert expected != usual and shown == bundles.block(expected)
    assert kernel.run("%%pysandbox --reset -i f\nf") and kernel.value["text/html"] == bundles.block(
        usual
    )


@pytest.mark.parametrize("between", ["pass", "%%pysandbox --timeout 0.1\nwhile True: pass"])
def test_a_file_that_is_written_again_is_saved_again_and_no_other_is(kernel, between, tmp_path):
    write = f"%%pysandbox --out {tmp_path}\nopen('report.csv', 'w').write('same')"
    kernel.run(f"%%pysandbox --reset --out {tmp_path}\nopen('other', 'w').write('1')")
    kernel.run(write)
    for path in tmp_path.iterdir():
        path.unlink()
    kernel.run(between)
    kernel.run(write)
    assert [link["download"] for link in links(kernel)] == ["report.csv"]
    assert [path.read_text() for path in tmp_path.iterdir()] == ["same"]
    kernel.run(f"%%pysandbox --out {tmp_path}\nopen('report.csv').read()")
    assert kernel.displayed == []


def test_sub_agents_pictures_are_shown_up_to_a_limit(kernel):
    draw = r"for n = 1, 20 do show('\137PNG\r\n\26\n' .. n) end finish(1)"
    kernel.run(f"Helper = agent(code({draw!r}))\nclass Lead(Agent):\n 'Leads.'\n agents = [Helper]")
    kernel.run("%%lua --agent Lead\nfor n = 1, 3 do AgentTool.call(Helper, 'draw') end")
    assert len(pictures(kernel)) == 50
    assert kernel.text_on("stderr") == "Pictures past this cell's limit, not shown: 10.\n"


def test_an_agent_gets_inputs_and_files_and_its_model_only_their_description(kernel):
    (kernel.folder / "rate.txt").write_text("3")
    snippet = "finish(int(f.n.sum()) * int(open('rate.txt').read()))"
    kernel.run("f = pd.DataFrame({'n': range(1000)})")
    kernel.run(f"A = agent(code({snippet!r}), language='python')")
    assert kernel.run("%%agent A --reset --dataframes -i f --file rate.txt\nAdd up.") == "1498500"
    told = kernel.run("str(A.config.model.requests[0].messages[0].parts)")
    assert "- f: " in told and "rate.txt" in told and "Add up." in told and "998" not in told


def test_an_agent_with_no_sandbox_gets_its_inputs_in_its_task(kernel):
    kernel.run("n = 4\nclass Echo(Agent):\n 'Echoes.'\n def handle(self, task): return task")
    assert kernel.run("%%agent Echo -i n\nhi") == "{'task': 'hi', 'n': 4}"


@pytest.mark.parametrize("magic", ["%%pysandbox", "%%agent A"])
def test_files_are_linked_and_replace_none_of_the_users(kernel, magic, tmp_path):
    (mine := tmp_path / "data.csv").write_text("mine")
    kernel.run("A = agent(lambda request: code(request.task), language='python')")
    code = "open('data.csv', 'a').write('!')\nfinish(1)"
    cell = f"{magic} --reset --file {mine} --out {tmp_path}\n{code}"
    for _ in range(2):
        kernel.run(cell)
        [link] = links(kernel)
        assert (kernel.folder / unquote(link["href"])).read_text() == "mine!"
    assert mine.read_text() == "mine"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data-2.csv", "data.csv"]


def test_a_files_name_is_text_and_its_link_downloads_it(kernel):
    (kernel.folder / "given").touch()
    name = 'javascript:run() "><img src=x onerror=run()>#?.svg'
    kernel.run(f"%%pysandbox --reset --file given\nopen({name!r}, 'w').write('<svg/>')\n1 / 0")
    [link] = links(kernel)
    assert link["href"].startswith("./sandbox-files/") and link["download"] == name
    assert (kernel.folder / unquote(link["href"])).read_text() == "<svg/>"


def test_a_file_is_not_written_through_a_link_and_the_cell_says_so(kernel, tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / "up").symlink_to(tmp_path)
    code = "import os\nos.mkdir('up')\nopen('up/x', 'w').write('1')"
    kernel.run(f"%%pysandbox --reset --import numpy --out {out}\n{code}")
    assert "not saved, and still in the sandbox: up/x (a link would" in kernel.text_on("stderr")
    assert not (tmp_path / "x").exists()


PERSON = """
from orchestrator._notebook.magics import cell_turn
from orchestrator._records.approvals import Decision
asked, wired = [], []
async def person(request, call):
    asked.append(request.arguments)
    if request.kind == "question":
        return Decision(True, "Acme")
    return Decision(True) if request.arguments["amount"] < 100 else Decision(False, "too much")
cell_turn.ask_for_decision = person
def wire(amount: int): wired.append(amount)
tools = [orchestrator.needs_approval(wire), HumanTool()]
Clerk = agent(lambda request: code(request.task), tools=tools, language="python")
"""


@pytest.mark.parametrize("magic", ["%%pysandbox --agent Clerk", "%%agent Clerk"])
def test_a_cell_asks_for_each_decision_and_goes_on_to_its_end(kernel, magic):
    kernel.run(PERSON)
    code = """
print("first")
name = HumanTool.ask("Whom?")
wire(5)
print("second")
try:
    wire(500)
except PermissionError as error:
    finish(f"{name}: {error}")
"""
    kernel.run(f"{magic} --reset -o name{code}")
    assert kernel.result == "'Acme: A person denied the call to wire: too much'"
    assert kernel.printed == "first\nsecond\n"
    assert kernel.run("wired, len(asked), name[:4]") == "([5], 3, 'Acme')"


def test_with_nobody_to_ask_the_call_is_not_made_and_the_next_cell_has_the_variables(kernel):
    kernel.run(f"""{PERSON}
from IPython.core.error import StdinNotImplementedError
async def nobody(request, call): raise StdinNotImplementedError
cell_turn.ask_for_decision = nobody
""")
    kernel.run("%%pysandbox --reset\ndef f(): return 7")
    told = kernel.run("%%pysandbox --agent Clerk\nwire(5)")
    assert told.startswith("The call to wire needs a person, and this front end cannot ask one")
    assert kernel.run("%%pysandbox --sandbox-memory 300\nf()") == "7"
    assert kernel.run("wired") == "[]"


def test_a_document_is_offered_for_download_and_a_video_is_embedded():
    pdf, video = Media(b"%PDF-1.7", "application/pdf"), Media(b"\0", "video/mp4")
    assert bundles.of_image(pdf)["text/html"].startswith('<a download="document-1.pdf" href="data:')
    assert bundles.of_image(video)["text/html"].startswith("<video controls")
