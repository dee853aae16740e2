"""The `runs` commands list and show the conversations that `chat --store` and the API save."""

import sys

import pytest

from orchestrator import Orchestrator
from tests import preloaded
from tests.agents import Broken, Held, Shout, agent
from tests.store import archive
from tests.store.helpers import command, everything_in, runs, sql
from tests.temporal.fleet import ROOT

COUNTER = f"{archive.__file__}:Counter"


def chat(*options, says):
    line = [sys.executable, "-m", "orchestrator", "chat", COUNTER, "--quiet", *options]
    return preloaded.run(line, says, cwd=ROOT)


async def test_a_chat_resumes_in_another_process(store):
    first = chat("--store", store, says="one\ntwo\n")
    id = first.stderr.split("--resume ")[1].split()[0]
    second = chat("--store", store, "--resume", id, says="three\n")
    assert (first.stdout, second.stdout) == ("turn 1\nturn 2\n", "turn 3\n")
    heading, row = (await command("runs", "list", "--store", store)).stdout.splitlines()
    assert heading.split() == ["ID", "AGENT", "STATE", "UPDATED", "SPENT", "TASK"]
    assert row.split()[:3] == [id, "Counter", "ok"]
    assert "15 tokens" in row and row.endswith("three")
    shown = await runs(store, "show", id)
    assert [turn["input"] for turn in shown["trace"]["children"]] == ["one", "two", "three"]
    assert len(shown["messages"]) == 6


async def test_runs_are_listed_latest_first_with_their_states(store, monkeypatch):
    held = Held()
    async with Orchestrator(store=store) as orc:
        await orc.execute(Shout, "x")
        await orc.execute(Broken, "x")
        await orc.start(Shout)
        await (await orc.start(held)).cast("wait")
        await held.until_waiting()
        listed = await runs(store, "list")
        monkeypatch.setenv("ORCHESTRATOR_STORE", store)
        assert len((await command("runs", "list", "--limit", "3")).stdout.splitlines()) == 1 + 3
    states = [(run["state"], run["in_use"]) for run in listed]
    assert states == [("running", True), ("no turn", True), ("failed", False), ("ok", False)]


async def test_what_is_stored_stays_text_and_reading_changes_nothing(store, tmp_path):
    hostile = "\x1b[2J<script>alert(1)</script>"
    async with Orchestrator(store=store) as orc:
        outcome = await orc.execute(agent("Lead", hostile), hostile)
    id, page, before = outcome.trace.details["conversation"], tmp_path / "p", everything_in(store)
    for arguments in (["list"], ["show", id]):
        printed = (await command("runs", *arguments, "--store", store)).stdout
        assert "Lead" in printed and "\x1b" not in printed
    assert (await command("runs", "show", id, "--store", store, "--html", page)).exit_code == 0
    assert "&lt;script&gt;alert" in page.read_text() and "<script>alert" not in page.read_text()
    assert everything_in(store) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["runs", "list", "--store", "sqlite:///typo.db"], "there is no store at"),
        (["runs", "list", "--store", "sqlite:///other.db"], "other.db holds no store"),
        (["runs", "list", "--store", "agents.db"], "a store is a URL"),
        (["runs", "show", "nobody", "--store", "sqlite:///agents.db"], "no conversation 'nobody'"),
        (["chat", COUNTER, "--resume", "x"], "--resume needs the --store"),
        (["chat", COUNTER, "--resume", "x", "--store", "sqlite:///agents.db"], "no conversation"),
    ],
)
async def test_misuse_is_named_and_creates_nothing(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    sql("sqlite:///other.db", "CREATE TABLE theirs (n INT)")
    async with Orchestrator(store="sqlite:///agents.db"):
        pass
    before = set(tmp_path.iterdir())
    result = await command(*arguments)
    assert result.exit_code == 2 and message in result.stderr
    assert set(tmp_path.iterdir()) == before
