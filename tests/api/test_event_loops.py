"""An orchestrator can be used with `async with`, without it, or through the blocking `run`."""

import asyncio
import time

import anyio
import pytest
from pydantic_ai.models import infer_model

import orchestrator
from orchestrator import Config, Orchestrator, OrchestratorError
from orchestrator.testing import ScriptedModel, code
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


def ask_on_a_new_loop(model, **options):
    async def ask():
        async with Orchestrator() as orc:
            return await orc.execute(agent(), "go", model=model, **options)

    return asyncio.run(ask())


def test_a_model_object_outlives_the_loop_that_first_used_it(provider):
    provider.reply, provider.keeps_connections = lambda request: "done", True
    model = infer_model(provider.api.model)
    outcomes = [ask_on_a_new_loop(model, model_settings={"max_retries": 0}) for _ in range(3)]
    assert [outcome.unwrap() for outcome in outcomes] == ["done"] * 3


def test_a_model_object_recovers_from_the_connection_of_a_loop_that_still_runs(provider):
    # The reply takes a moment, as a real one does, so that the client has to wait for it.
    provider.reply, provider.keeps_connections = lambda request: time.sleep(0.1) or "done", True
    model = infer_model(provider.api.model)
    assert orchestrator.run(agent(), "go", model=model).unwrap() == "done"
    assert ask_on_a_new_loop(model).unwrap() == "done"


def test_if_a_model_is_tied_to_another_loop_the_reason_says_what_to_do():
    arrived = asyncio.Event()

    async def reply(request):
        asyncio.get_running_loop().call_soon(arrived.set)
        await arrived.wait()
        arrived.clear()
        return "done"

    model = ScriptedModel(reply)
    assert ask_on_a_new_loop(model).unwrap() == "done"
    assert "one Model object for each loop" in ask_on_a_new_loop(model).reason.message
