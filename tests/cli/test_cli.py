import json
import signal
import subprocess
import sys

import psutil
import pytest
from typer.testing import CliRunner

from orchestrator._cli.main import app
from tests.processes import SPIN, alive, guests, wait_until
from tests.sandbox.test_other_kernels import NO_LANDLOCK, output_of

AGENTS = '''
from orchestrator import Agent

def double(n: int):
    print("a tool's own print")
    return 2 * n

class Shout(Agent):
    """Upper-cases text."""
    def handle(self, task):
        return {"text": task.upper()}

class Lead(Agent):
    """Leads."""
    tools = [double]
    agents = [Shout]
'''


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "team.py").write_text(AGENTS)
    (tmp_path / "broken.py").write_text("x = 1\n1 / 0\n")

    def cli(*arguments, script=None):
        if script is not None:
            data = script if isinstance(script, bytes) else script.encode()
            (tmp_path / arguments[1]).write_bytes(data)
        return CliRunner().invoke(app, arguments, catch_exceptions=False)

    return cli


def test_run_prints_the_value(cli):
    result = cli("run", "team.py:Shout", "hi")
    assert (result.exit_code, result.stdout) == (0, '{"text": "HI"}\n')


@pytest.mark.parametrize("name", ["s.lua", "s.py"])
def test_eval_with_check_lists_the_mistakes_and_runs_nothing(cli, name):
    arguments = ("eval", name, "--agent", "team.py:Lead", "--check")
    result = cli(*arguments, script="double(1)\ndouble('x')")
    assert (result.exit_code, result.stderr) == (1, "")
    assert result.stdout.startswith(f"{name}:2: bad call to double")
    [error] = json.loads(cli(*arguments, "--json").stdout)["errors"]
    assert (error["kind"], error["line"]) == ("mistake", 2)
    result = cli(*arguments, script="double(1)")
    assert (result.exit_code, result.output) == (0, "")


def test_model_reaches_the_agent(cli):
    result = cli("run", "team.py:Lead", "hi", "--model", "nobody:knows")
    assert result.exit_code == 2 and "nobody:knows" in result.stderr


@pytest.mark.parametrize("name", ["s.lua", "s.py"])
def test_eval_takes_the_language_from_the_extension_and_json_is_one_object(cli, name):
    script = "print('a')\nAgentTool.call(Shout, 'x').value['text'] %s str(double(2))"
    script = script % "+" if name == "s.py" else script.replace("str", "tostring") % ".."
    result = cli("eval", name, "--agent", "team.py:Lead", "--json", script=script)
    printed = json.loads(result.stdout)
    assert (result.exit_code, printed["ok"], printed["value"]) == (0, True, "X4")
    assert printed["output"] == "a\n"


def test_a_cancel_exits_with_1(cli):
    result = cli("eval", "s.lua", "--timeout", "0.2", "--json", script=SPIN["lua"])
    printed = json.loads(result.stdout)
    assert (result.exit_code, printed["ok"], printed["reason"]["error"]) == (1, False, "timeout")
    plain = cli("eval", "s.py", "--quiet", script="print('a')\n1 / 0")
    assert (plain.exit_code, plain.stdout) == (1, "a\n")
    assert plain.stderr == "runtime: line 2: ZeroDivisionError: division by zero\n"


def test_json_stays_valid_for_values_that_json_lacks(cli):
    script = "[b'\\xff', float('nan'), {1: 2, None: 3}, '\\ud800\\x1b\\x9b', 10**5000 > 0]"
    value = json.loads(cli("eval", "s.py", "--json", script=script).stdout)["value"]
    assert value == ["base64:/w==", "nan", {"1": 2, "null": 3}, "\ud800\x1b\x9b", True]


def test_control_sequences_are_shown_and_not_obeyed(cli):
    result = cli("eval", "s.lua", script="print('\\27[2J\\r'..'x')")
    assert result.stdout == "\\u001b[2J\\u000dx\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "team.py", "x"], "FILE:Agent"),
        (["run", "nowhere.py:A", "x"], "no file nowhere.py"),
        (["run", "team.py:Led", "x"], "It has: Shout, Lead"),
        (["run", "broken.py:A", "x"], "broken.py, line 2: ZeroDivisionError"),
        (["run", "team.py:Lead", "x"], "Lead has no model"),
        (["eval", "nowhere.lua"], "No such file"),
        (["eval", "script.txt"], ".lua or .py"),
        (["eval", "team.py", "--timeout", "-1"], "greater than 0"),
        (["eval", "team.py", "--trace", "out.txt"], ".html or .json"),
        (["eval", "team.py", "--trace", "nowhere/out.html"], "cannot write"),
        (["prompt", "team.py:Shout"], "no model is told"),
        (["mcp", "team.py:Lead", "--host", "0.0.0.0"], "give a bearer token"),
        (["mcp", "team.py:Lead", "--verifier", "team.py:Lead"], "no verifier 'Lead'"),
        (["eval"], "Missing argument"),
    ],
)
def test_misuse_exits_with_2_and_names_the_cause(cli, arguments, message):
    result = cli(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize("suffix", [".lua", ".LUA", ".py"])
@pytest.mark.parametrize(
    "saved",
    [
        lambda text: b"\xef\xbb\xbf" + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: b"#!/usr/bin/env orchestrator" + text.encode(),
        lambda text: b"\xef\xbb\xbf#!/bin/x" + text.replace("\n", "\r\n").encode(),
    ],
    ids=["bom", "crlf", "cr", "shebang", "all"],
)
def test_scripts_as_people_save_them_run_as_clean_ones_do(cli, suffix, saved):
    result = cli("eval", f"größe 東京{suffix}", script=saved("\nprint('é🚀')\nnope()\n"))
    assert result.stdout == "é🚀\n"
    assert result.stderr.splitlines()[-1].startswith("runtime: line 3: ")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_another_encoding_is_named_as_the_cause(cli, encoding):
    text = "print('e')" if encoding == "utf-16-le" else "print('é')"
    result = cli("eval", "s.lua", script=text.encode(encoding))
    assert result.exit_code == 2 and "save it as UTF-8" in result.stderr


def test_ctrl_c_leaves_no_process_behind(tmp_path):
    (tmp_path / "spin.lua").write_text(SPIN["lua"])
    command = [sys.executable, "-m", "orchestrator", "eval", str(tmp_path / "spin.lua")]
    # A shell starts its background jobs with SIGINT ignored, and children inherit that.
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as host:
        wait_until(lambda: guests(psutil.Process(host.pid)))
        family = psutil.Process(host.pid).children(recursive=True)
        host.send_signal(signal.SIGINT)
        assert b"Traceback" not in host.communicate()[1]
    assert host.returncode == 130
    wait_until(lambda: not any(map(alive, family)))


def test_where_nothing_can_be_confined_the_refusal_names_the_option_that_runs_code(
    cli, monkeypatch
):
    monkeypatch.setattr("sys.platform", "darwin")
    refused = cli("eval", "a.lua", "--quiet", script="6 * 7")
    assert refused.exit_code and "--isolation process" in refused.stderr
    ran = cli("eval", "a.lua", "--quiet", "--isolation", "process")
    assert (ran.exit_code, ran.stdout) == (0, "42\n")
    assert "double" in cli("prompt", "team.py:Lead", "--isolation", "process").stdout
    assert "'kernel', 'process'" in cli("eval", "a.lua", "--isolation", "none").stderr


def test_without_landlock_a_model_with_dataframes_is_promised_no_folder(tmp_path):
    (file := tmp_path / "analyst.py").write_text(
        "from orchestrator import Agent, Config\n"
        "class Analyst(Agent):\n"
        "    'Analyses.'\n"
        "    config = Config(language='python', dataframes=True)"
    )
    program = f"from orchestrator._cli.main import app; app(['prompt', '{file}:Analyst'])"
    assert "You have a working folder" in output_of(program)
    assert "You have a working folder" not in output_of(NO_LANDLOCK + program)
