"""The command asks on a terminal when a run pauses, and approves nothing anywhere else."""

import json
import shlex
import signal
import time
from pathlib import Path

import pytest

from tests.cli.terminal import Terminal, piped

AGENTS = '''
import os
from orchestrator import Agent, Config, HumanTool, needs_approval
from orchestrator.testing import ScriptedModel, code

def note(text: str):
    with open("effects", "a") as effects:
        effects.write(text + "\\n")

def wire(to: str, amount: int = 5):
    note(f"wired {amount}")
    return f"sent {amount}"

def crash():
    os.kill(os.getpid(), 9)

class Clerk(Agent):
    """Runs its task."""
    tools = [note, needs_approval(wire), crash, HumanTool()]
    config = Config(model=ScriptedModel(lambda r: code(r.task), repeat=True, tokens=(10, 2)))
'''
CLERK, STORE = "team.py:Clerk", ["--store", "sqlite:///agents.db"]
PAY = "note('before'); finish(wire('Ada'))"
PROMPT = "Approve? [y, n, or n REASON] "


@pytest.fixture(autouse=True)
def team(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("team.py").write_text(AGENTS)
    Path("effects").touch()


def effects():
    return Path("effects").read_text().splitlines()


def reply(terminal, prompt, line):
    terminal.until(prompt)
    terminal.type(f"{line}\n")


def ending(terminal):
    return terminal.process.stdout.read(), terminal.process.wait(30)


@pytest.mark.parametrize("store", [[], STORE], ids=["in memory", "stored"])
def test_run_asks_until_the_reply_is_clear_and_reports_the_whole_turn(store):
    with Terminal("run", CLERK, PAY, "--json", "--trace", "out.json", *store) as terminal:
        terminal.until('Clerk wants to call wire with:\r\n  to = "Ada"\r\n  amount = 5\r\n')
        for unclear in ("", "y but only 3"):
            reply(terminal, PROMPT, unclear)
        terminal.until(PROMPT)
        assert effects() == ["before"] and "awaiting_approval" not in terminal.screen
        terminal.type("y\n")
        terminal.until("1 agent, 1 request, 12 tokens")
        printed, status = ending(terminal)
    result = json.loads(printed)
    assert (status, result["value"], result["usage"]["requests"]) == (0, "sent 5", 1)
    assert effects() == ["before", "wired 5"]
    parts = json.loads(Path("out.json").read_text())["children"]
    assert [part["kind"] for part in parts] == ["model", "snippet"]


def test_eval_takes_an_answer_and_a_denial_while_no_clock_runs():
    script = "print('first')\nto = HumanTool.ask('To whom?')\nprint(to)\nwire(to)"
    Path("pay.py").write_text(script)
    with Terminal("eval", "pay.py", "--agent", CLERK, "--timeout", "2", "--quiet") as terminal:
        terminal.until("Clerk asks:\r\n  To whom?\r\n? ")
        time.sleep(2.1)  # longer than the timeout
        terminal.type("Bob\n")
        reply(terminal, PROMPT, "n not today")
        terminal.until("A person denied the call to wire: not today")
        assert (ending(terminal), effects()) == (("first\nBob\n", 1), [])


def test_arguments_are_whole_and_inert_and_an_early_yes_does_not_count():
    to = r"'\27[2J\r\n[red]\u{202e}\u{200b}\u{e0041}' .. string.rep('x', 30000) .. 'END'"
    task = f"finish(pcall(wire, {to}) and 1)"
    with Terminal("run", CLERK, task, "--quiet", typed_ahead="y\n") as terminal:
        terminal.until(PROMPT)
        shown = r"\u001b[2J\r\n[red]\u202e\u200b\udb40\udc41" + "x" * 30000 + "END"
        assert f'  to = "{shown}"\r\n' in terminal.screen and "\x1b" not in terminal.screen
        terminal.type("n\n")
        assert (ending(terminal), effects()) == (("false\n", 0), [])


@pytest.mark.parametrize(("how", "status"), [("end of input", 3), ("interrupt", 130)])
def test_leaving_the_prompt_approves_nothing_and_says_how_to_resume(how, status):
    with Terminal("run", CLERK, PAY, "--quiet", *STORE) as terminal:
        terminal.until(PROMPT)
        if how == "interrupt":
            terminal.process.send_signal(signal.SIGINT)
        else:
            terminal.type("\x04")
        terminal.until(f"orchestrator chat {CLERK} --resume ")
        assert (ending(terminal), effects()) == (("", status), ["before"])
    assert json.loads(piped("runs", "list", "--json", *STORE).stdout)[0]["state"] == "paused"


@pytest.mark.parametrize("command", [["run", CLERK, PAY], ["chat", CLERK]], ids=["run", "chat"])
def test_a_pipe_cannot_approve(command):
    result = piped(*command, input=f"{PAY}\ny\nnote('after')\n")
    assert (result.returncode, result.stdout, effects()) == (3, "", ["before"])
    assert 'to = "Ada"' in result.stderr and "nothing was approved" in result.stderr
    assert "tool wire waiting" in result.stderr and "With --store" in result.stderr


def test_a_stored_pause_is_listed_and_shown_and_resumes_as_the_message_says():
    result = piped("run", CLERK, PAY, "--json", "--quiet", *STORE)
    [request] = json.loads(result.stdout)["reason"]["pending"]
    assert (result.returncode, request["arguments"]) == (3, {"to": "Ada", "amount": 5})
    id = request["conversation"]
    assert piped("runs", "list", *STORE).stdout.splitlines()[1].split()[:3] == [
        id,
        "Clerk",
        "paused",
    ]
    shown = piped("runs", "show", id, *STORE).stdout
    assert f'{request["id"]}:\nClerk wants to call wire with:\n  to = "Ada"\n' in shown
    assert json.loads(piped("runs", "show", id, "--json", *STORE).stdout)["pending"] == [request]

    command = shlex.split(result.stderr.rpartition(": orchestrator ")[2])
    with Terminal(*command, *STORE) as terminal:
        reply(terminal, PROMPT, "yes")
        assert terminal.process.stdout.readline() == "sent 5\n"
        reply(terminal, "> ", "finish(wire('Bob', 7))")
        reply(terminal, PROMPT, "Y")
        terminal.until("> ")
        terminal.type("\x04")
        assert ending(terminal) == ("sent 7\n", 0)
    assert effects() == ["before", "wired 5", "wired 7"]
    after = json.loads(piped("runs", "show", id, "--json", *STORE).stdout)
    assert (after["state"], after["pending"]) == ("ok", [])


@pytest.mark.parametrize(("answer", "printed"), [("y", "went on\n"), ("n", "")])
def test_a_chat_offers_to_resume_a_turn_that_was_cut_short(answer, printed):
    crashed = piped("chat", CLERK, *STORE, input="note('once'); pcall(crash); finish('went on')")
    id = crashed.stderr.split("--resume ")[1].split()[0]
    with Terminal("chat", CLERK, "--resume", id, "--quiet", *STORE) as terminal:
        reply(terminal, "Resume it? [y, n] ", answer)
        terminal.until("> ")
        terminal.type("\x04")
        assert (ending(terminal), effects()) == ((printed, 0), ["once"])
