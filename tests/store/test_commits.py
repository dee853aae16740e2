"""Saves that wait together share a commit, and nothing begins before its commit."""

import threading
from contextlib import suppress

import anyio
import pytest
import sqlalchemy

from orchestrator import Orchestrator, StoreError
from orchestrator._core.code import workspace
from orchestrator._store import attachments, database, group_commit
from tests.agents import agent
from tests.processes import until
from tests.store.helpers import sql

TOOL_ROWS = """SELECT status FROM orchestrator_nodes WHERE content LIKE '{"kind": "tool"%'"""


class Commits:
    """Counts commits, and can make the store's thread wait at one."""

    def __init__(self):
        self.count, self.allowed = 0, threading.Event()
        self.allowed.set()

    def __call__(self, connection):
        if threading.current_thread().name == "store":
            self.count += 1
            assert self.allowed.wait(20)


@pytest.fixture
def commits():
    sqlalchemy.event.listen(sqlalchemy.Engine, "commit", commits := Commits())
    yield commits
    commits.allowed.set()
    sqlalchemy.event.remove(sqlalchemy.Engine, "commit", commits)


async def test_each_call_in_a_row_finds_its_beginning_and_the_earlier_answers_stored(store):
    def look():
        return sorted(status for (status,) in sql(store, TOOL_ROWS))

    async with Orchestrator(store=store) as orc:
        seen = await orc.eval(agent(tools=[look]), "return {look(), look(), look()}")
    assert seen.value == [["running"], ["ok", "running"], ["ok", "ok", "running"]]


async def test_an_answer_is_stored_though_no_call_follows_it(store):
    async with Orchestrator(store=store) as orc, anyio.create_task_group() as tasks:
        tasks.start_soon(orc.eval, agent(tools=[one]), "one(); while true do end")
        await until(lambda: sql(store, TOOL_ROWS) == [("ok",)])
        tasks.cancel_scope.cancel()


async def one(*_: int):
    return 1


@pytest.mark.parametrize(
    "script",
    ["for n = 1, 300 do one() end", "t = {}; for n = 1, 300 do t[n] = n end; parallel_map(one, t)"],
)
async def test_a_call_takes_at_most_one_commit(store, commits, monkeypatch, script):
    # On a busy machine, an answer would often not wait long enough for the next call.
    monkeypatch.setattr(group_commit, "_SECONDS_FOR_ANOTHER_SAVE", 60)
    async with Orchestrator(store=store) as orc:
        (await orc.eval(agent(tools=[one]), script)).unwrap()
    assert commits.count <= 300 + 10  # opening the store, and the turn itself, take the rest


@pytest.mark.parametrize("deleted", [0, 1])
async def test_waiting_conversations_share_a_commit_and_only_one_at_fault_fails(
    store, commits, deleted
):
    asked, errors = [], {}
    lead = agent("Lead", lambda request: asked.append(commits.count) or "Done.", repeat=True)

    async def call(chat):
        try:
            (await chat.call("Go.")).unwrap()
        except StoreError as error:
            errors[chat.id] = str(error)

    async with Orchestrator(store=store) as orc:
        first, *others = [await orc.start(lead) for _ in range(21)]
        await call(first)
        for chat in others[:deleted]:
            sql(store, f"DELETE FROM orchestrator_conversations WHERE id = '{chat.id}'")
        commits.allowed.clear()
        commits.count = 0
        asked.clear()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(call, first)
            await until(lambda: commits.count)
            for chat in others:
                tasks.start_soon(call, chat)
            await anyio.wait_all_tasks_blocked()
            assert asked == []
            commits.allowed.set()
    assert len(asked) == 21 - deleted
    assert errors == {
        chat.id: f"{chat.id} has been taken over by another owner, or deleted, so it stops here"
        for chat in others[:deleted]
    }
    assert deleted or max(asked) < 21


async def test_a_commit_that_hangs_fails_all_who_wait_though_the_first_has_left(
    store, commits, monkeypatch
):
    begun, errors = [], []

    async def pay():
        begun.append(1)

    async def call(chat):
        with pytest.raises(StoreError, match=r"did not answer in 0\.2 s") as raised:
            await chat.eval("pay()")
        errors.append(raised.value)

    async with Orchestrator(store=store) as orc:
        writing, first, *others = [await orc.start(agent("Lead", tools=[pay])) for _ in range(4)]
        commits.allowed.clear()
        commits.count = 0
        monkeypatch.setattr(database, "_SECONDS_TO_ANSWER", 0.2)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(call, writing)
            await until(lambda: commits.count)
            leaving = anyio.CancelScope()

            async def leave():
                with leaving, suppress(StoreError):  # it tries to save that it was cancelled
                    await first.eval("pay()")

            tasks.start_soon(leave)
            await anyio.wait_all_tasks_blocked()
            for chat in others:
                tasks.start_soon(call, chat)
            await anyio.wait_all_tasks_blocked()
            leaving.cancel()
        monkeypatch.undo()
        commits.allowed.set()
    assert (len(errors), begun) == (3, [])


async def test_a_stored_call_does_no_work_for_each_file(tmp_path, monkeypatch):
    compared = []
    for module, name in (workspace, "_changed_names"), (attachments, "_rows"):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, real=real: compared.append(1) or real(*a))
    async with Orchestrator(store=f"sqlite:///{tmp_path}/agents.db") as orc:
        script, files = "for n = 1, 100 do one() end", {"a.txt": b"a"}
        (await orc.eval(agent(tools=[one]), script, files=files)).unwrap()
    assert 0 < len(compared) < 20
