"""The cell magics and the live display, tested in a real IPython kernel."""

from pathlib import Path

import nbformat
import psutil
import pytest
from jupyter_client.manager import start_new_kernel
from nbclient import NotebookClient

from tests.processes import SPIN, alive, guests, wait_until

TOUR = Path(__file__).parents[2] / "examples" / "tour.ipynb"
SETUP = f'''
%load_ext orchestrator
import anyio, orchestrator
from orchestrator import Agent, Config, HumanTool, Orchestrator
from orchestrator.human import ask_in_notebook
from orchestrator.testing import ScriptedModel, code

class Spinner(Agent):
    """Spins."""
    config = Config(model=ScriptedModel(code({SPIN["lua"]!r})))

class Lead(Agent):
    """Waits for a spinner."""
    agents = [Spinner]
    tools = [HumanTool(ask_in_notebook)]
    config = Config(model=ScriptedModel(code("AgentTool.call(Spinner, 'go')")))
'''


class Kernel:
    def __init__(self):
        self.manager, self.client = start_new_kernel()
        self.process = psutil.Process(self.manager.provisioner.pid)
        self.run(SETUP)

    def start(self, cell):
        return self.client.execute(cell, allow_stdin=True, stop_on_error=False)

    def finish(self, request):
        """Wait for a cell to end, and return its messages as (type, content) pairs."""
        self.messages = []
        while True:
            message = self.client.get_iopub_msg(timeout=30)
            if message["parent_header"].get("msg_id") == request:
                if message["content"].get("execution_state") == "idle":
                    return self.messages
                self.messages.append((message["msg_type"], message["content"]))

    def run(self, cell):
        """Run a cell, and return its value as text, or its traceback if it failed."""
        self.finish(self.start(cell))
        return self.result

    @property
    def result(self):
        for kind, content in self.messages:
            if kind == "execute_result":
                return content["data"]["text/plain"]
            if kind == "error":
                return "\n".join(content["traceback"])
        return None

    @property
    def printed(self):
        return "".join(content["text"] for kind, content in self.messages if kind == "stream")

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)


@pytest.fixture(scope="module")
def shared_kernel():
    kernel = Kernel()
    yield kernel
    kernel.close()


@pytest.fixture
def kernel(shared_kernel):
    yield shared_kernel
    shared_kernel.run("%%lua --reset\nx = nil")


def test_the_tour_runs(tmp_path):
    notebook = nbformat.read(TOUR, as_version=4)
    NotebookClient(notebook, timeout=60, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    values = [output.data for output in outputs if output.output_type == "execute_result"]
    table, best, answer, north, outcome, *totals = values
    assert "<th>north</th>" in table["text/html"]
    assert best["text/plain"] == "'north'"
    assert "North sold the most, 18,234" in answer["text/html"]
    assert north["text/plain"] == "18234"
    assert outcome == {"text/plain": "Ok(value=32676)"}  # its tree is the output above it
    tree = outputs[[output.get("data") for output in outputs].index(outcome) - 1].data
    assert tree["text/html"].count("<details") == 12
    assert "2 of 2 (max_calls)" in tree["text/html"]
    assert [data["text/plain"] for data in totals] == ["32676", "32676"]
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 2
    assert (tmp_path / "sandbox-files" / "shops.csv").read_text().startswith("shop,total\n")
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []


@pytest.mark.parametrize("magic", ["%%lua", "%%pysandbox"])
def test_variables_last_until_a_reset_and_pass_in_and_out(kernel, magic):
    kernel.run("import pandas; df = pandas.DataFrame({'n': [1, None]}, index=['a', 'b']); n = 20")
    assert kernel.run(f"{magic} -i n,df\nprint('\\x1b[2J')\nm = n + 1") is None
    assert kernel.printed == "\\u001b[2J\n"
    assert kernel.run(f"{magic} -o m -o copy\ncopy = df\nm * 2") == "42"
    records = "(copy[0], copy[1].get('n')) == ({'index': 'a', 'n': 1.0}, None)"
    assert kernel.run(f"m, {records if magic == '%%lua' else 'copy.equals(df)'}") == "(21, True)"
    assert kernel.run(f"{magic} --reset\nm + 1").startswith("runtime: line 2: ")


def test_a_timeout_is_for_one_cell_and_keeps_the_data(kernel):
    kernel.run("%%lua\nkept = 1")
    assert kernel.run(f"%%lua --timeout 0.1\n{SPIN['lua']}").startswith("timeout: ")
    assert kernel.run("%%lua\nwhile os.clock() < 0.2 do end; return kept") == "1"


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("%%lua -i nothing\n1", "'nothing' is not defined in this notebook"),
        ("%%lua --agent Lead --timeout -1\n1", "greater than 0"),
        ("%%lua -o typo\ntpyo = 1", "no such global"),
        ("%%agent anyio\nhi", "is not an agent"),
    ],
)
def test_a_mistake_is_one_message_with_no_traceback(kernel, cell, message):
    assert message in kernel.run(cell) and "Traceback" not in kernel.result


@pytest.mark.parametrize("magic", ["%%lua", "%%pysandbox"])
def test_redefining_an_agent_changes_the_tools_and_keeps_the_variables(kernel, magic):
    define = "def {0}(): return {1}\nclass Mine(Agent):\n 'Mine.'\n tools = [{0}]"
    kernel.run(define.format("tool", 1))
    function = "function f() return kept end" if magic == "%%lua" else "f = lambda: kept"
    kernel.run(f"{magic} --agent Mine\nkept = tool()\n{function}")
    kernel.run(define.format("tool", 2))
    assert kernel.run(f"{magic} --agent Mine\nf() + tool()") == "3"
    assert "'tool' is not defined" in kernel.run(f"{magic}\ntool()")
    assert kernel.run(f"{magic}\nf()") == "1"


def test_an_agent_cell_holds_a_conversation_through_a_redefinition(kernel):
    reply = "lambda r: f'{r.instructions[:3]} {len(r.messages)}'"
    define = "class Talker(Agent):\n '%s'\n config = Config(model=ScriptedModel(%s, repeat=True))"
    kernel.run(define % ("Old", reply))
    assert kernel.run("%%agent Talker\nhi") == "'Old 1'"
    kernel.run(define % ("New", reply))
    assert kernel.run("%%agent Talker -o answer\nagain") == kernel.run("answer") == "'New 3'"
    assert kernel.run("%%agent Talker --reset\nhi") == "'New 1'"
    kernel.run("n = 4\n" + define % ("Sum", "code('finish(n + 1)')"))
    assert kernel.run("%%agent Talker -i n\nadd one") == "5"


def test_a_guard_sees_the_cell_and_not_the_copying_of_its_variables(kernel):
    kernel.run("seen = []\nclass Watched(Agent):\n 'W.'\n def guard(s, code): seen.append(code)")
    kernel.run("%%lua --agent Watched -o y\ny = 1")
    assert kernel.run("y, seen") == "(1, ['\\ny = 1\\n'])"


def test_await_and_the_blocking_api_work_across_cells(kernel):
    kernel.run("orc = Orchestrator(); chat = await orc.start(Lead, binding_scope='conversation')")
    kernel.run("await chat.eval('x = 5');")
    assert kernel.run("(await chat.eval('x')).value") == "5"
    assert kernel.run("orchestrator.run(Lead, 'hi', model=ScriptedModel('yes')).value") == "'yes'"
    kernel.run("orc.close()")


@pytest.mark.parametrize(
    "cell",
    [
        "%%agent Lead --reset\ngo",
        "orchestrator.run(Lead, 'go')",
        "await Orchestrator().execute(Lead, 'go')",
        "async with Orchestrator() as orc:\n await orc.execute(Lead, 'go')",
    ],
    ids=["magic", "blocking", "await", "async with"],
)
def test_the_tree_shows_live_and_an_interrupt_kills_it(kernel, cell):
    before = guests(kernel.process)
    request = kernel.start(cell)
    while True:
        message = kernel.client.get_iopub_msg(timeout=30)
        html = message["content"].get("data", {}).get("text/html", "")
        if html.count('class="snippet running"') == 2:
            break
    assert (message["msg_type"], message["parent_header"]["msg_id"]) == (
        "update_display_data",
        request,
    )

    def started():
        return [process for process in guests(kernel.process) if process not in before]

    wait_until(lambda: len(started()) == 2)
    kernel.manager.interrupt_kernel()
    kernel.finish(request)
    assert started() == []
    assert kernel.run("%%lua\n1 + 1") == "2"


def test_a_question_is_asked_in_the_notebook_and_withdrawn_at_the_deadline(kernel):
    assert kernel.run("%%lua --agent Lead --timeout 0.3\nHumanTool.ask('First?')").startswith(
        "timeout"
    )
    assert "withdrawn" in kernel.printed
    assert kernel.client.get_stdin_msg(timeout=30)["content"]["prompt"] == "Lead asks: First? "
    request = kernel.start("%%lua --agent Lead\nHumanTool.ask('Second?')")
    assert kernel.client.get_stdin_msg(timeout=30)["content"]["prompt"] == "Lead asks: Second? "
    kernel.client.input("yes")
    kernel.finish(request)
    assert kernel.result == "'yes'"


def test_a_restart_leaves_no_process():
    kernel = Kernel()
    kernel.start("%%agent Lead\ngo")
    wait_until(lambda: len(guests(kernel.process)) == 2)
    family = kernel.process.children(recursive=True)
    kernel.manager.restart_kernel(now=True)
    wait_until(lambda: not any(map(alive, family)))
    kernel.close()
