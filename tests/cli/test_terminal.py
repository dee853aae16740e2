"""The command as a separate process, on a terminal and on pipes."""

import json
import signal
import subprocess

import pytest

import orchestrator
from orchestrator.testing import ScriptedModel
from tests.cli.terminal import COMMAND, Terminal, piped

AGENTS = '''
from orchestrator import Agent, Config, HumanTool
from orchestrator.human import ask_in_terminal
from orchestrator.testing import ScriptedModel, code

def reply(request):
    if request.task.startswith("run "):
        return code(request.task.removeprefix("run "))
    return f"{request.task} is message {len(request.messages) // 2 + 1}"

class Helper(Agent):
    """Helps."""

class Lead(Agent):
    """Leads."""
    def __init__(self): print("not for standard output")
    agents = [Helper]
    tools = [HumanTool(ask_in_terminal)]
    config = Config(model=ScriptedModel(reply, repeat=True, tokens=(10, 2)))
'''


@pytest.fixture(autouse=True)
def team(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "team.py").write_text(AGENTS)


def test_piped_progress_is_plain_lines_and_the_trace_is_saved(tmp_path):
    task = "run print('\\27[2J'); finish(AgentTool.call(Helper, '[red]\\27]0;x\\7').value)"
    result = piped("run", "team.py:Lead", task, "--trace", "out.json")
    lines = result.stderr.splitlines()
    assert "\x1b" not in result.stdout + result.stderr
    assert lines[0].startswith("agent Lead running")
    assert any(line.startswith("    agent Helper ok") and "[red]" in line for line in lines)
    assert lines[-1].startswith("2 agents, 2 requests, 24 tokens, cost unknown")
    trace = json.loads((tmp_path / "out.json").read_text())
    assert (trace["usage"]["requests"], trace["children"][1]["output"]) == (2, "\x1b[2J\n")


def test_a_failed_run_still_leaves_its_trace_as_one_page(tmp_path):
    (tmp_path / "s.py").write_text("1 / 0")
    assert piped("eval", "s.py", "--trace", "out.html").returncode == 1
    page = (tmp_path / "out.html").read_text()
    assert page.startswith("<!doctype html>") and "ZeroDivisionError" in page


def test_on_a_terminal_the_tree_is_live_and_gives_way_to_a_question():
    task = "run finish(HumanTool.ask('Which \\27[31mone?'))"
    with Terminal("run", "team.py:Lead", task) as terminal:
        terminal.until("running")
        terminal.until("Which \\u001b[31mone?\r\n? ")
        terminal.type("the blue\n")
        terminal.until("1 agent, 1 request")
        assert terminal.process.stdout.read() == "the blue\n"
        # This sequence erases a line, which shows that the tree was redrawn.
        assert "\x1b[2K" in terminal.screen


def test_a_withdrawn_question_does_not_take_the_next_line(tmp_path):
    with Terminal("chat", "team.py:Lead", "--timeout", "1") as terminal:
        terminal.until("> ")
        terminal.type("run HumanTool.ask('Well?')\n")
        terminal.until("Well?\r\n? ")
        terminal.process.send_signal(signal.SIGINT)
        terminal.until("withdrawn")
        terminal.until("> ")
        terminal.type("hello\n")
        assert terminal.process.stdout.readline() == "hello is message 2\n"
        terminal.until("> ")
        terminal.type("\x04")
        assert terminal.process.wait(30) == 0


def test_output_is_utf_8_whatever_the_locale(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    (tmp_path / "s.lua").write_text("'é'", encoding="utf-8")
    assert subprocess.check_output([*COMMAND, "eval", "s.lua", "--quiet"]) == "é\n".encode()


def test_chat_takes_a_line_a_turn_from_a_pipe():
    result = piped("chat", "team.py:Lead", "--quiet", input="one\r\n\ntwo")
    assert result.stdout == "one is message 1\ntwo is message 2\n"
    assert result.stderr == "not for standard output\n"


def test_prompt_prints_exactly_what_the_model_is_told():
    model, team = ScriptedModel("done"), {}
    exec(AGENTS, team)
    orchestrator.run(team["Lead"], "go", model=model)
    [request] = model.requests
    assert piped("prompt", "team.py:Lead").stdout == request.instructions + "\n"
    told = json.loads(piped("prompt", "team.py:Lead", "--json").stdout)
    assert [tool["name"] for tool in told["tools"]] == request.tools


def test_a_saved_trace_has_its_images(tmp_path):
    (tmp_path / "s.py").write_text(r"show(b'\xff\xd8\xff')")
    for name in ("out.json", "out.html"):
        assert piped("eval", "s.py", "--trace", name).returncode == 0
    [snippet] = json.loads((tmp_path / "out.json").read_text())["children"]
    assert snippet["images"] == [{"data": "base64:/9j/", "media_type": "image/jpeg"}]
    page = (tmp_path / "out.html").read_text()
    assert "img-src data:" in page and r"src=\"data:image/jpeg;base64,/9j/\"" in page
