"""Which trees a cell is left with, and how questions are asked where there are no widgets."""

import io
import re
import sys
import time

import nbformat
import pexpect
import pytest
from nbclient import NotebookClient

from orchestrator import Orchestrator
from orchestrator._notebook.live.progress import ManyRuns, Progress
from orchestrator._notebook.live.rows import Rows
from orchestrator._notebook.widgets.executions import _SECONDS_BETWEEN_BATCHES
from tests.agents import Broken, Echo
from tests.notebook.live_agents import Scripted
from tests.notebook.test_notebook import Kernel

SETUP = """from tests.notebook.live_agents import *
from tests.agents import Echo
from orchestrator._notebook.widgets.forms import ask_for_decision
from orchestrator import ApprovalRequest
orc = Orchestrator()"""
ONE_LINE = "Interrupted. The run was stopped."
UNDONE = (
    "Interrupted. The sandbox's variables are back as they were before the agent's last snippet."
)
SPINNING = "wait_for('a file that is never made')"


@pytest.fixture(scope="module")
def kernel():
    kernel = Kernel()
    assert kernel.run(SETUP) is None
    yield kernel
    kernel.close()


def trees(kernel):
    """List the trees that the last cell shows, as they are after all its updates."""
    shown = {}
    for number, (_, content) in enumerate(kernel.messages):
        if "text/html" in content.get("data", ()):
            place = content.get("transient", {}).get("display_id", number)
            shown[place] = content["data"]["text/html"].rpartition("</style>")[2]
    return list(shown.values())


def until_message(kernel, wanted):
    while not wanted(message := kernel.client.get_iopub_msg(timeout=30)):
        pass
    return message


def until_shown(kernel, text):
    until_message(kernel, lambda message: text in str(message["content"].get("data")))


@pytest.mark.parametrize(
    "cell",
    [
        "out = orchestrator.run(Scripted, 'finish(1)')",
        "orchestrator.run(Scripted, 'finish(1)')",
        "out = await orc.execute(Scripted, 'finish(1)')",
        "await orc.execute(Scripted, 'finish(1)')",
        "async with Orchestrator() as own:\n await own.execute(Scripted, 'finish(1)')",
        "%%agent Scripted --reset\nfinish(1)",
        "out = orchestrator.run(Scripted, 'finish(1)'); 1 / 0",
    ],
)
def test_a_run_leaves_exactly_one_tree_with_its_cost(kernel, cell):
    kernel.run(cell)
    [tree] = trees(kernel)
    assert "960 tokens, $0.0024" in tree and "running" not in tree


def test_an_outcome_shows_its_tree_in_a_later_cell(kernel):
    kernel.run("out = orchestrator.run(Echo, 'quick')")
    assert len(trees(kernel)) == 1
    kernel.run("out")
    [tree] = trees(kernel)
    assert "quick" in tree


def test_a_run_that_pauses_and_resumes_has_one_tree_and_another_chat_has_its_own(kernel):
    kernel.run(
        "first, second = await orc.start(Scripted), await orc.start(Scripted)\n"
        "for chat in (first, second):\n"
        "    await chat.call('finish(wire(\"Acme\", lookup(250)))')\n"
        "await first.approve(first.pending[0].id)"
    )
    approved, waiting = trees(kernel)
    assert "sent 250 to Acme" in approved and "lookup" in approved and "960 tokens" in approved
    assert "sent 250 to Acme" not in waiting and "waiting" in waiting


def test_a_loop_of_runs_leaves_a_few_trees_that_hold_them_all(kernel):
    kernel.run("for n in range(40): await orc.execute(Scripted, f'finish({n})')")
    *own, shared = trees(kernel)
    assert len(own) == 10
    assert "finish(39)" in shared and f"{30 * 960:,} tokens" in shared


def test_a_slow_cell_that_calls_nothing_has_no_tree(kernel):
    assert kernel.run("%%lua --timeout 0.8\nwhile true do end").startswith("timeout")
    assert trees(kernel) == []


def test_a_cast_that_outlasts_its_cell_ends_its_tree_later(kernel, tmp_path):
    file = tmp_path / "go"
    script = f"AgentTool.start_link(Auditor, {{'region': 1, 'after': '{file}'}})"
    kernel.run("chat = await orc.start(Scripted, binding_scope='conversation')")
    kernel.finish(request := kernel.start(f"await chat.eval({script!r});"))
    file.touch()
    final = until_message(kernel, lambda message: "is in order" in str(message["content"]))
    assert final["parent_header"]["msg_id"] == request
    assert "running" not in final["content"]["data"]["text/html"].rpartition("</style>")[2]


@pytest.mark.parametrize(
    "cell",
    [
        f"orchestrator.run(Scripted, {SPINNING!r})",
        f"await orc.execute(Scripted, {SPINNING!r})",
        f"async with Orchestrator() as own:\n await own.execute(Scripted, {SPINNING!r})",
        f"import asyncio; await asyncio.gather(orc.execute(Scripted, {SPINNING!r}))",
        f"%%agent Scripted --reset\n{SPINNING}",
    ],
    ids=["blocking", "await", "async with", "gather", "magic"],
)
def test_an_interrupt_shows_one_line_and_one_tree(kernel, cell):
    request = kernel.start(cell)
    until_shown(kernel, "tool running")
    kernel.manager.interrupt_kernel()
    kernel.finish(request)
    assert kernel.result == (UNDONE if cell.startswith("%%") else ONE_LINE)
    [tree] = trees(kernel)
    assert "cancelled" in tree and "960 tokens" in tree and "running" not in tree


def test_an_interrupt_of_other_code_keeps_its_traceback(kernel):
    told = kernel.run("orchestrator.run(Echo, 'done')\ndef mine(): raise KeyboardInterrupt\nmine()")
    assert "Traceback" in told and "mine" in told


def test_an_exception_handler_that_was_there_first_still_works(kernel):
    kernel.run(
        "from orchestrator._notebook.live.live import shorten_interrupts\n"
        "shell = get_ipython(); before = shell.custom_exceptions, shell.CustomTB\n"
        "shell.set_custom_exc((EOFError,), lambda *_, **__: print('mine'))\n"
        "shorten_interrupts(shell, lambda: False)\n"
        "raise EOFError"
    )
    printed = kernel.printed
    kernel.run("shell.custom_exceptions, shell.CustomTB = before")
    assert printed == "mine\n"


@pytest.mark.parametrize(
    ("typed", "decision"),
    [("Y", "(True, '')"), ("n", "(False, '')"), ("", "(False, '')"), ("why", "(False, 'why')")],
)
def test_a_console_is_asked_for_a_decision_in_its_input_box(kernel, typed, decision):
    request = kernel.start(
        "d = await ask_for_decision(ApprovalRequest('1', 'Clerk', 'wire', {'to': 'A\\x1b'}))\n"
        "d.approved, d.text"
    )
    prompt = kernel.client.get_stdin_msg(timeout=30)["content"]["prompt"]
    assert prompt.startswith('Approve wire {"to": "A\\u001b"}?')
    kernel.client.input(typed)
    kernel.finish(request)
    assert kernel.result == decision


@pytest.mark.parametrize("front_end", ["refuses widgets", "ignores widgets"])
def test_a_notebook_without_widgets_is_asked_in_its_input_box(kernel, front_end):
    setup = (
        "from orchestrator._notebook.widgets import front_end; front_end._probes.clear()\n"
        f"front_end._SECONDS_TO_ANSWER = {100 if front_end == 'refuses widgets' else 0.1}"
    )
    assert kernel.run(setup) is None
    session, shell = kernel.client.session, kernel.client.shell_channel
    content = {"code": "await ask_in_notebook('Which?')", "allow_stdin": True}
    shell.send(request := session.msg("execute_request", content, metadata={"cellId": "a cell"}))
    probe = until_message(kernel, lambda message: "_esm" in str(message["content"]))
    if front_end == "refuses widgets":
        shell.send(session.msg("comm_close", {"comm_id": probe["content"]["comm_id"], "data": {}}))
    assert kernel.client.get_stdin_msg(timeout=30)["content"]["prompt"] == "Which? "
    kernel.client.input("this one")
    kernel.finish(request["header"]["msg_id"])
    assert kernel.result == "'this one'"


def test_all_of_a_batch_that_runs_a_waiting_cell_again_is_run(kernel):
    session, shell = kernel.client.session, kernel.client.shell_channel

    def send(cell, code):
        content = {"code": code, "allow_stdin": True}
        shell.send(request := session.msg("execute_request", content, metadata={"cellId": cell}))
        return request["header"]["msg_id"]

    kernel.run(
        "from orchestrator._notebook.widgets import front_end\n"
        "front_end._probes.clear(); front_end._SECONDS_TO_ANSWER = 100; ran = []"
    )
    send("asks", "ran.append(orchestrator.run(Clerk, 'Pay').value)")
    send("last", "ran.append('queued')")
    probe = until_message(kernel, lambda message: "_esm" in str(message["content"]))
    loaded = {"method": "custom", "content": {"type": "loaded"}}
    shell.send(session.msg("comm_msg", {"comm_id": probe["content"]["comm_id"], "data": loaded}))
    until_shown(kernel, "Which account?")
    time.sleep(2 * _SECONDS_BETWEEN_BATCHES)  # only the time between them tells two batches apart
    send("first", "ran.append('first')")
    send("asks", "ran.append('asks')")
    kernel.finish(send("last", "front_end._probes.clear(); ran"))
    assert kernel.result == "['first', 'asks']"


def test_a_notebook_that_runs_unattended_fails_a_question_and_saves_no_widget():
    cells = [
        "%load_ext orchestrator\nimport orchestrator\nfrom tests.notebook.live_agents import *",
        "%%lua --agent Scripted\nreturn select(2, pcall(HumanTool.ask, 'Which?'))",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(notebook, timeout=60).execute()
    tree, error = notebook.cells[1].outputs
    assert "the program that runs this notebook takes no input" in error.data["text/plain"]
    assert set(tree.data) == {"text/html", "text/plain"} and "Which?" in tree.data["text/html"]
    assert "widgets" not in notebook.metadata


def test_in_a_terminal_a_withdrawn_question_does_not_take_the_next_answer(tmp_path):
    program = (
        "import orchestrator; from tests.notebook.live_agents import *\n"
        # It is one write, because the tree's thread prints its last line at the same time.
        "print('got ' + orchestrator.run(Impatient, 'go').value)"
    )
    options = ["--ext=orchestrator", f"--ipython-dir={tmp_path}", "--colors=nocolor", "-c", program]
    command = sys.executable, ["-m", "IPython", *options]
    with pexpect.spawn(*command, cwd=tmp_path, encoding="utf-8", timeout=60) as terminal:
        terminal.logfile_read = screen = io.StringIO()
        terminal.expect_exact("Delete the old backups? ")
        terminal.send("ye")
        terminal.expect_exact("ye")
        (tmp_path / "go").touch()
        terminal.expect_exact("Email the customer? ")
        terminal.sendline("no")
        terminal.expect(pexpect.EOF)
    assert "got no" in screen.getvalue() and "withdrawn" in screen.getvalue()
    assert screen.getvalue().count("<agent Impatient") == 1


async def test_a_running_snippet_shows_what_it_has_printed(tmp_path):
    progress, outputs = Progress(), []

    def watch(event):
        progress.record(event)
        if progress.printed:
            rows = Rows(progress).describe(progress.tree()).values()
            outputs.extend(re.findall("(?s)>output</small> <pre[^>]*>(.*?)</pre>", "".join(rows)))
            (tmp_path / "seen").touch()

    async with Orchestrator(on_event=watch, deltas=True) as orc:
        await orc.eval(Scripted, f"print('so far\\x1b'); wait_for('{tmp_path}/seen')")
    assert outputs[0] == "so far\\u001b\n"
    assert progress.printed == {}


async def test_the_tree_of_a_long_loop_lets_go_of_successes_and_keeps_failures_and_costs():
    runs = ManyRuns()
    async with Orchestrator(on_event=runs.record) as orc:
        for _ in range(1005):
            await orc.execute(Echo, "again")
        await orc.execute(Broken, "the last")
        await orc.execute(Scripted, "finish(1)")
    tree = runs.tree()
    assert (len(tree.children), tree.omitted, tree.usage.tokens) == (1001, 6, 960)
    assert "cannot do the last" in tree.children[-1].result


@pytest.mark.parametrize("package", ["anywidget", "ipykernel"])
def test_a_library_that_is_too_old_for_widgets_is_named_once(kernel, package, tmp_path):
    (metadata := tmp_path / f"{package}-0.1.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Name: {package}\nVersion: 0.1\n")
    forget = "extras._too_old.cache_clear()"
    kernel.run(
        "import sys; from sandbox._host.base import extras\n"
        "from orchestrator._notebook.widgets.front_end import probe_widgets\n"
        f"sys.path.insert(0, {str(tmp_path)!r}); {forget}\n"
        "try: probes = [probe_widgets(), probe_widgets()]\n"
        f"finally: sys.path.pop(0); {forget}\n"
        "probes"
    )
    warning = rf'needs {package} [\d.]+ or later, and 0.1 is installed. .* "notebook" extra'
    assert len(re.findall(warning, kernel.printed)) == 1 and kernel.result == "[None, None]"
