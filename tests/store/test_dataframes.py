"""A store keeps the DataFrames among a conversation's variables."""

import pytest

from orchestrator import ConfigError, Orchestrator
from tests.agents import agent
from tests.dataframes import VISITS, assert_same
from tests.store.helpers import sql

COUNT = "select count(*) from orchestrator_attachments where kind = 'part'"


async def test_they_come_back_and_only_those_still_in_use_are_kept(store):
    lead = agent(language="python", dataframes=True, binding_scope="conversation")
    async with Orchestrator(store=store) as orc:
        chat = await orc.start(lead)
        (await chat.eval("rest, beds = t[1:], t['beds']", inputs={"t": VISITS})).unwrap()
        parts = sql(store, COUNT)
        (await chat.eval("import pandas; big = pandas.Series(range(99_999)) * 3")).unwrap()
        assert sql(store, COUNT) > parts
        (await chat.eval("del t, big; beds = beds + 1")).unwrap()
    assert sql(store, COUNT) == parts
    async with Orchestrator(store=store) as orc:
        with pytest.raises(ConfigError, match="need dataframes=True"):
            await orc.resume(lead, chat.id, dataframes=False)
        rest, beds = (await (await orc.resume(lead, chat.id)).eval("rest, beds")).unwrap()
    assert_same(rest, VISITS[1:])
    assert_same(beds, VISITS["beds"] + 1)
