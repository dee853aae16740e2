"""`timeout` and `sequential` hold on the functions of pydantic-ai's agents and tools."""

import threading

import anyio
import pydantic_ai
import pytest

from orchestrator import Config, Orchestrator, sequential, tool
from orchestrator.testing import ScriptedModel, tool_call
from tests.agents import agent

SCRIPT = "AgentTool.call(Clerk, 'go').value"


def lead_of(*functions):
    """Make the caller of an agent that calls the first function, and answers with its result."""
    model = ScriptedModel(tool_call(functions[0].__name__), lambda request: request.last)
    return agent(agents=[pydantic_ai.Agent(model, name="Clerk", tools=functions)])


async def test_an_agents_model_is_told_that_its_function_ran_past_its_timeout():
    async def hang():
        await anyio.sleep_forever()

    async with Orchestrator() as orc:
        outcome = await orc.eval(lead_of(tool(hang, timeout=0.01)), SCRIPT)
    told = "hang did not finish within 0.01 s. It may or may not have had effect."
    assert told in outcome.value
    assert [(node.name, node.result) for node in outcome.trace.failures()] == [("hang", told)]


@pytest.mark.parametrize("listed_by", ["an agent", "a tool"])
async def test_a_sequential_function_overlaps_no_call_from_another_conversation(listed_by):
    steps, both_called = [], anyio.Event()

    @sequential
    async def write():
        steps.append("in")
        await both_called.wait()
        await anyio.wait_all_tasks_blocked()
        steps.append("out")

    calls = []

    async def count(call, proceed):
        calls.append(call.tool)
        if len(calls) == 2:
            both_called.set()
        return await proceed()

    lead, script = lead_of(write), SCRIPT
    if listed_by == "a tool":
        lead, script = agent(tools=[pydantic_ai.Tool(write)]), "write()"
    async with Orchestrator(around_tool_call=count) as orc, anyio.create_task_group() as tasks:
        for _ in range(2):
            tasks.start_soon(orc.eval, lead, script)
    assert steps == ["in", "out", "in", "out"]


async def test_a_thread_that_outlives_its_call_keeps_the_next_call_waiting():
    entered, released, threads = threading.Event(), threading.Event(), []

    @sequential
    def write():
        threads.append(threading.current_thread())
        entered.set()
        released.wait()
        return len(threads)

    async with Orchestrator(Config(language="python")) as orc:
        try:
            chat = await orc.start(lead_of(write))
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(chat.eval, SCRIPT)
                await anyio.to_thread.run_sync(entered.wait)
                await chat.stop()
            blocked = await orc.eval(agent(tools=[write]), "write()", sandbox_timeout=0.2)
            assert (blocked.reason.error, len(threads)) == ("timeout", 1)
        finally:
            released.set()
        assert (await orc.eval(agent(tools=[write]), "write()")).value == 2
