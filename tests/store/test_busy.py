"""A conversation that is in use is told apart from an outage, and can be waited for."""

import anyio
import pytest

from orchestrator import ConfigError, ConversationBusy, Orchestrator, StoreError
from tests.agents import Shout


@pytest.mark.parametrize("wait", [0, 0.1])
async def test_a_conversation_that_stays_in_use_is_busy(store, wait):
    async with Orchestrator(store=store) as orc, Orchestrator(store=store) as other:
        chat = await orc.start(Shout)
        for each in (orc, other):
            with pytest.raises(ConversationBusy, match="is in use") as raised:
                await each.resume(Shout, chat.id, wait=wait)
        assert isinstance(raised.value, StoreError)
        assert (await chat.call("mine")).value == "MINE"


async def test_those_who_wait_get_the_conversation_one_after_another(store):
    answers = []

    async def take_a_turn(orc, id):
        chat = await orc.resume(Shout, id, wait=60)
        answers.append((await chat.call("next")).value)
        await chat.stop()

    async with Orchestrator(store=store) as orc, Orchestrator(store=store) as other:
        chat = await orc.start(Shout)
        async with anyio.create_task_group() as group:
            for each in (orc, other, other):
                group.start_soon(take_a_turn, each, chat.id)
            await anyio.wait_all_tasks_blocked()
            answers.append((await chat.call("first")).value)
            await chat.stop()
    assert answers == ["FIRST", "NEXT", "NEXT", "NEXT"]


@pytest.mark.parametrize("wait", [-1, "5", None, True, float("nan")])
async def test_wait_is_a_number_of_seconds(orc, wait):
    with pytest.raises(ConfigError, match="wait must be a number of seconds"):
        await orc.resume(Shout, "agent_1", wait=wait)
