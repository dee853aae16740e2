"""What a store needs of the place where it is kept."""

import os

import pytest
from sqlalchemy import text

from orchestrator import Orchestrator, StoreError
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


async def test_the_error_that_a_pooler_causes_names_the_pooler(database):
    def prepare_twice(transaction):
        for _ in range(2):
            transaction.execute(text("PREPARE twice AS SELECT 1"))

    async with Orchestrator(store=database) as orc:
        with pytest.raises(StoreError, match=r"already exists.*PgBouncer.*session mode"):
            await orc._runtime.storage.database.read(prepare_twice)


async def test_a_sqlite_store_that_is_removed_while_in_use_takes_no_more_turns(tmp_path):
    async with Orchestrator(store=f"sqlite:///{tmp_path}/agents.db") as orc:
        chat = await orc.start(agent())
        (tmp_path / "agents.db").unlink()
        with pytest.raises(StoreError, match="has been removed"):
            await chat.eval("return 1")
