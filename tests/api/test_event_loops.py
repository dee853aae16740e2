"""An orchestrator can be used with `async with`, without it, or through the blocking `run`."""

import asyncio

import anyio
import pytest

import orchestrator
from orchestrator import Config, Orchestrator, OrchestratorError
from orchestrator.testing import code
from tests.agents import Shout, agent


async def test_run_blocks_and_works_inside_a_running_loop():
    assert orchestrator.run(agent("Lead", code("finish(1 + 1)")), "go").value == 2


def test_without_async_with_a_chat_outlives_the_callers_loops():
    loops = set()

    async def note():
        loops.add(asyncio.get_running_loop())

    orc = Orchestrator(Config(binding_scope="conversation"))
    chat = asyncio.run(orc.start(agent(tools=[note])))
    asyncio.run(chat.eval("x = 5; note()"))
    assert anyio.run(chat.eval, "note(); return x", backend="trio").value == 5
    assert len(loops) == 1
    orc.close()
    assert asyncio.run(chat.eval("x")).reason.error == "stopped"
    with pytest.raises(OrchestratorError, match="closed"):
        asyncio.run(orc.execute(Shout, "a"))


async def test_an_exception_in_the_block_leaves_async_with_as_itself():
    with pytest.raises(KeyError):
        async with Orchestrator() as orc:
            await orc.start(Shout)
            raise KeyError
