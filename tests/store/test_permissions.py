"""What a store needs of the place where it is kept."""

import os

import psycopg
import pytest

from orchestrator import Orchestrator, StoreError
from tests import servers
from tests.agents import agent


async def test_only_its_owner_can_read_a_new_sqlite_store(tmp_path):
    earlier = os.umask(0o022)
    try:
        async with Orchestrator(store=f"sqlite:///{tmp_path}/agents.db") as orc:
            await orc.eval(agent(), "return 1")
            modes = {path.name: path.stat().st_mode & 0o077 for path in tmp_path.iterdir()}
    finally:
        os.umask(earlier)
    assert modes == {f"agents.db{end}": 0 for end in ("", "-wal", "-shm", "-owners")}


async def test_a_pooler_in_session_mode_works(postgres):
    with servers.pgbouncer(postgres.new_database(), "session") as store:
        async with Orchestrator(store=store) as orc:
            chat = await orc.start(lead := agent(), binding_scope="conversation")
            await chat.eval("n = 41")
        async with Orchestrator(store=store) as orc:
            assert (await (await orc.resume(lead, chat.id)).eval("return n + 1")).value == 42


async def test_a_pooler_in_transaction_mode_is_refused_once_it_shares_a_session(postgres):
    with servers.pgbouncer(postgres.new_database(), "transaction") as store:
        async with Orchestrator(store=store):
            with pytest.raises(StoreError, match=r"another has used.*PgBouncer.*session mode"):
                await Orchestrator(store=store).__aenter__()


@pytest.mark.parametrize("replaced", [0, 100])
async def test_a_clash_of_prepared_statements_names_the_pooler(postgres, replaced):
    with servers.pgbouncer(postgres.new_database(), "transaction") as store:
        async with Orchestrator(store=store) as orc:
            for _ in range(10):  # so that its statements are prepared
                await orc.eval(agent(), "return 1")
            with psycopg.connect(store, autocommit=True) as another_program:
                another_program.execute("DEALLOCATE ALL")
                for number in range(replaced):
                    another_program.execute(f"PREPARE _pg3_{number} (int) AS SELECT $1")
            with pytest.raises(StoreError, match=r"PgBouncer.*session mode"):
                await orc.eval(agent(), "return 1")


async def test_a_sqlite_store_that_is_removed_while_in_use_takes_no_more_turns(tmp_path):
    async with Orchestrator(store=f"sqlite:///{tmp_path}/agents.db") as orc:
        chat = await orc.start(agent())
        (tmp_path / "agents.db").unlink()
        with pytest.raises(StoreError, match="has been removed"):
            await chat.eval("return 1")
