"""`tool` renames, describes and bounds an entry of `tools`."""

import itertools
import threading
import time
from functools import partial

import anyio
import pytest

import orchestrator
from orchestrator import (
    Agent,
    Config,
    ConfigError,
    Context,
    Orchestrator,
    delegation,
    idempotent,
    needs_approval,
    sequential,
    tool,
)
from tests.agents import Echo, agent

CAUGHT = {
    "lua": "local ok, problem = pcall(slow); return tostring(problem)",
    "python": "try:\n    slow()\nexcept TimeoutError as e:\n    said = f'TimeoutError: {e}'\nsaid",
}


def add_v2(a: int, b: int) -> int:
    """An old description."""
    return a + b


async def test_the_model_sees_and_calls_a_tool_by_its_new_name(orc):
    tools = [tool(add_v2, name="add", description="Add two."), tool(lambda: 7, name="seven")]
    lead = agent("Lead", lambda request: request.instructions, tools=tools)
    prompt = (await orc.execute(lead, "go")).value
    assert "Add two." in prompt and "add_v2" not in prompt and "old description" not in prompt
    assert (await orc.eval(lead, "add(seven(), 1)")).value == 8
    assert "bad call to add:" in (await orc.eval(lead, "add('x', 1)")).reason.message


async def test_it_decorates_functions_and_methods_and_renames_a_namespace(orc):
    @tool
    def plain():
        return 1

    class Orders:
        @tool(name="total")
        def total_v2(self, year: int):
            return year

    lead = agent(tools=[plain, tool(Orders(), name="Mine"), Orders()])
    assert (await orc.eval(lead, "plain() + Mine.total(2) + Orders.total(4)")).value == 7
    assert (plain(), Orders().total_v2(3)) == (1, 3)


async def test_a_partial_and_a_second_tool_keep_the_earlier_options(orc):
    named = tool(tool(add_v2, name="add"), description="Add one.")
    assert (await orc.eval(agent(tools=[partial(named, b=1)]), "add(2)")).value == 3


MARKS = [needs_approval, idempotent, sequential, tool(name="slow", timeout=0.01)]


@pytest.mark.parametrize("marks", list(itertools.permutations(MARKS)))
async def test_it_combines_with_the_other_marks_in_any_order(marks):
    async def function():
        await anyio.sleep_forever()

    for each in marks:
        function = each(function)
    async with Orchestrator() as orc:
        chat = await orc.start(agent(tools=[function]))
        [request] = (await chat.eval("slow()")).pending
        assert request.tool == "slow"
        assert (
            "slow did not finish within 0.01 s" in (await chat.approve(request.id)).reason.message
        )


async def test_a_timeout_cancels_the_tool_and_the_snippet_can_catch_it(orc, language):
    seen = []

    async def slow(context: Context):
        seen.extend([context, context.deadline - time.monotonic()])
        await anyio.sleep_forever()

    outcome = await orc.eval(agent(tools=[tool(slow, timeout=0.05)]), CAUGHT[language])
    assert "TimeoutError: slow did not finish within 0.05 s" in outcome.value
    assert seen[0].cancelled and seen[1] <= 0.051


async def test_a_sync_tool_that_times_out_is_told_and_is_not_waited_for(orc, language):
    contexts, released = [], threading.Event()

    def slow(context: Context):
        contexts.append(context)
        released.wait()

    try:
        outcome = await orc.eval(agent(tools=[tool(slow, timeout=0.2)]), CAUGHT[language])
    finally:
        released.set()
    assert "did not finish" in outcome.value and contexts[0].cancelled


async def test_a_methods_timeout_overrides_its_objects_and_an_earlier_deadline_holds(orc):
    class Clock:
        async def left(self, context: Context):
            return context.deadline - time.monotonic()

        @tool(timeout=1000)
        async def longer(self, context: Context):
            return context.deadline - time.monotonic()

    lead = agent(tools=[tool(Clock(), timeout=5)])
    assert 4 < (await orc.eval(lead, "Clock.left()")).value <= 5
    assert 50 < (await orc.eval(lead, "Clock.longer()")).value <= 60


async def test_the_clock_starts_after_the_approval_and_the_wait_for_a_turn():
    moments = []

    async def approve(request):
        moments.append(time.monotonic())
        return True

    async def work(n: int, context: Context):
        could_begin = max(moments)
        await anyio.wait_all_tasks_blocked()
        moments.append(time.monotonic())
        return context.deadline - 5 >= could_begin - 0.001

    lead = agent(tools=[tool(sequential(needs_approval(work)), timeout=5)])
    async with Orchestrator(Config(language="python"), on_approval=approve) as orc:
        assert (await orc.eval(lead, "work(0)")).value is True
        lead = agent(tools=[tool(sequential(work), timeout=5)])
        assert (await orc.eval(lead, "parallel_map(work, [1, 2, 3])")).value == [True] * 3


class Twice:
    def one(self):
        pass

    @tool(name="one")
    def two(self):
        pass


def on_a_contract():
    class Writer(Agent):
        @tool(timeout=1)
        @delegation
        def write(self):
            """Write."""


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: tool(add_v2, name="a b"), "must be an identifier"),
        (lambda: tool(add_v2, description=3), "must be text"),
        (lambda: tool(add_v2, timeout=0), "positive number of seconds"),
        (lambda: tool(add_v2, timeout="5"), "positive number of seconds"),
        (lambda: tool(add_v2, timeout=float("nan")), "positive number of seconds"),
        (lambda: tool(add_v2, timout=1), "Did you mean 'timeout'"),
        (lambda: tool("add"), r"write tool\(name='add'\)"),
        (on_a_contract, "write is a contract"),
        (lambda: orchestrator.run(agent(tools=[tool(add_v2, name="end")]), "go"), "keyword in Lua"),
        (lambda: orchestrator.run(agent(tools=[Twice()]), "go"), "both named Twice.one"),
        (lambda: orchestrator.run(agent(agents=[tool(Echo, name="E")]), "go"), r"tool\(\) is for"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(ConfigError, match=message):
        mistake()
