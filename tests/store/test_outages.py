"""A store that cannot be used raises a clear error, and its data is intact afterwards."""

import os
import sqlite3
import subprocess
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import anyio
import pytest
import sqlalchemy

import orchestrator
from orchestrator import ConfigError, Orchestrator, StoreError
from orchestrator.events import SnippetEnded
from orchestrator.testing import code
from tests import servers
from tests.agents import Shout, agent
from tests.processes import until
from tests.store.helpers import everything_in, said, sql


@pytest.fixture
def small_disk():
    with tempfile.TemporaryDirectory() as folder:
        mount = ["mount", "-t", "tmpfs", "-o", "size=16m,mode=700", "tmpfs", folder]
        if subprocess.run(mount, capture_output=True).returncode:
            servers.unavailable("a disk that can be filled takes the right to mount a tmpfs")
        try:
            yield Path(folder)
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture(params=["sqlite", "postgres"])
def store_on_small_disk(request, small_disk):
    if request.param == "sqlite":
        yield f"sqlite:///{small_disk}/agents.db"
        return
    # This needs a server of its own: the shared one would lose the tablespace at the unmount.
    with servers.Postgres() as postgres:
        servers.give_to_postgres(small_disk)
        postgres.execute(f"CREATE TABLESPACE small LOCATION '{small_disk}'")
        yield postgres.new_database("TABLESPACE small")


def fill(ballast):
    with ballast.open("wb", buffering=0) as file, suppress(OSError):
        while True:
            file.write(bytes(4096))


def recorder():
    effects = []

    def effect():
        effects.append(1)

    return agent(
        "Lead", "Noted.", repeat=True, tools=[effect], binding_scope="conversation"
    ), effects


async def test_a_full_disk(store_on_small_disk, small_disk):
    store, (lead, _) = store_on_small_disk, recorder()
    long = os.urandom(500_000).hex()
    async with Orchestrator(store=store) as orc:
        chat = await orc.start(lead)
        await chat.call("One.")
        await chat.eval("kept = 1")
        before = everything_in(store)
        fill(small_disk / "ballast")
        with pytest.raises(StoreError, match=r"cannot be used: .*(disk is full|No space left)"):
            await chat.call(long)
        assert len(lead.model.requests) == 1
        (small_disk / "ballast").unlink()
        assert everything_in(store) == before
        assert await chat.call("Two.")
        await chat.stop()
        again = await orc.resume(lead, chat.id)
        assert again.messages == chat.messages
        assert (await again.eval("kept")).value == 1
    if store.startswith("sqlite"):
        assert sql(store, "PRAGMA integrity_check") == [("ok",)]


async def test_a_database_that_goes_down_and_comes_back():
    lead, effects = recorder()
    with servers.Postgres() as postgres:
        store = postgres.new_database().replace("test@", "test:hunter2@")
        async with Orchestrator(store=store) as orc:
            chat = await orc.start(lead)
            await chat.call("One.")
            before = everything_in(store)
            postgres.crash()
            for attempt in (chat.eval("effect()"), chat.call("Two."), orc.execute(lead, "New.")):
                with pytest.raises(StoreError, match=r"cannot be used: .*refused") as caught:
                    await attempt
                assert "hunter2" not in str(caught.value)
            with pytest.raises(StoreError, match="cannot be used"):
                await Orchestrator(store=store).__aenter__()
            assert (effects, len(lead.model.requests)) == ([], 1)
            postgres.start()
            assert everything_in(store) == before
            assert await chat.call("Three.")
            await chat.stop()
            assert (await orc.resume(lead, chat.id)).messages == chat.messages


async def test_a_snippet_cannot_catch_the_failure_and_go_on():
    with servers.Postgres() as postgres:

        def pull_the_plug():
            postgres.crash()

        lead, effects = recorder()
        lead.tools.append(pull_the_plug)
        async with Orchestrator(store=postgres.new_database()) as orc:
            with pytest.raises(StoreError):
                await orc.eval(lead, "pcall(pull_the_plug); pcall(effect)")
    assert effects == []


async def test_a_step_waits_for_another_writer_of_the_file(tmp_path):
    store, (lead, _) = f"sqlite:///{tmp_path}/agents.db", recorder()
    async with Orchestrator(store=store) as orc:
        chat = await orc.start(lead)
        with closing(sqlite3.connect(tmp_path / "agents.db", isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(chat.call, "One.")
                await anyio.wait_all_tasks_blocked()
                assert lead.model.requests == []
                other.execute("COMMIT")
        assert said(chat.messages) == ["One.", "Noted."]


async def test_a_save_that_is_cancelled_and_lands_leaves_nothing_stale(tmp_path, request):
    store, waiting = f"sqlite:///{tmp_path}/agents.db", []
    other = sqlite3.connect(tmp_path / "agents.db", isolation_level=None, check_same_thread=False)

    def lock(event):
        if isinstance(event, SnippetEnded):
            other.execute("BEGIN IMMEDIATE")

    def watch(connection, cursor, statement, *_):
        if other.in_transaction and statement == "BEGIN IMMEDIATE":
            waiting.append(statement)

    hook = (sqlalchemy.Engine, "before_cursor_execute", watch)
    sqlalchemy.event.listen(*hook)
    request.addfinalizer(other.close)
    request.addfinalizer(lambda: sqlalchemy.event.remove(*hook))
    async with Orchestrator(store=store, on_event=lock) as orc, anyio.create_task_group() as tasks:
        chat = await orc.start(agent("Lead", code("secret = 42")))
        tasks.start_soon(chat.call, "One.")
        await until(lambda: waiting)
        tasks.start_soon(chat.stop)
        await anyio.wait_all_tasks_blocked()
        other.execute("COMMIT")
    assert sql(store, "SELECT * FROM orchestrator_variables") == []


async def test_a_file_that_is_no_database_is_left_as_it_is(tmp_path):
    (file := tmp_path / "notes.txt").write_text(
        "Not a database, but long enough to be read as one."
    )
    with pytest.raises(StoreError, match=r"notes\.txt cannot be used: file is not a database"):
        await Orchestrator(store=f"sqlite:///{file}").__aenter__()
    assert (list(tmp_path.iterdir()), file.read_text()[:3]) == ([file], "Not")


def test_a_folder_that_is_missing(tmp_path):
    with pytest.raises(StoreError, match=r"missing/agents\.db cannot be used"):
        orchestrator.run(Shout, "x", store=f"sqlite:///{tmp_path}/missing/agents.db")


@pytest.mark.parametrize(
    "url",
    [
        "agents.db",
        "",
        "sqlite://",
        "sqlite:///a?b",
        "sqlite:///:memory:",
        "mysql://u:hunter2@h/d",
        Path("a.db"),
    ],
)
def test_what_is_no_store_is_refused_with_an_example(url):
    with pytest.raises(ConfigError, match=r"sqlite:///agents\.db") as caught:
        Orchestrator(store=url)
    assert "hunter2" not in str(caught.value)
