import anyio
import pytest

from orchestrator import Agent, Orchestrator, OutcomeError
from orchestrator.testing import code
from tests.agents import Broken, Held, Memory, Shout, agent
from tests.processes import both_backends, until


@pytest.fixture
def language():
    return "lua"


async def test_a_chat_keeps_its_history_and_its_running_total(orc):
    Lead = agent("Lead", "first", lambda request: str(len(request.messages)), tokens=(5, 1))
    chat = await orc.start(Lead)
    await chat.call("one")
    second = await chat.call("two")
    assert (second.value, len(chat.messages)) == ("3", 4)
    assert (second.usage.input_tokens, chat.usage.input_tokens) == (5, 10)


@both_backends
async def test_casts_and_calls_are_handled_in_order(orc):
    chat = await orc.start(Memory)
    for n in range(20):
        await chat.cast(n)
    assert (await chat.call("last")).value == [*range(20), "last"]


async def test_stop_ends_the_running_turn_and_refuses_more(orc):
    held = Held()
    chat = await orc.start(held)

    async def stop():
        await held.until_waiting()
        await chat.stop()

    outcome, _ = await anyio.gather(chat.call("wait"), stop())
    assert (outcome.reason.error, held.cancelled) == ("stopped", ["wait"])
    assert (await chat.call("more")).reason.error == "stopped"
    with pytest.raises(OutcomeError, match="stopped"):
        await chat.cast("more")


async def test_an_idle_chat_stops(orc):
    chat = await orc.start(Shout, idle_timeout=0.01)
    await until(lambda: chat._mailbox.stopped)
    assert (await chat.call("a")).reason.error == "stopped"


@both_backends
async def test_leaving_the_block_stops_all_that_is_running():
    held, outcomes = Held(), []

    async def execute():
        outcomes.append(await orc.execute(held, "wait 2"))

    async with anyio.create_task_group() as tasks, Orchestrator() as orc:
        await (await orc.start(held)).cast("wait 1")
        tasks.start_soon(execute)
        await until(lambda: len(held.started) == 2)
    assert sorted(held.cancelled) == ["wait 1", "wait 2"]
    assert outcomes[0].reason.error == "stopped"


async def test_a_class_is_made_once_a_conversation_and_an_instance_is_used_as_it_is(orc):
    assert [(await orc.execute(Memory, n)).value for n in (1, 2)] == [[1], [2]]
    shared = Memory()
    assert [(await orc.execute(shared, n)).value for n in (1, 2)] == [[1], [1, 2]]


async def test_an_agent_may_choose_its_tools_when_it_is_made(orc):
    class Counter(Agent):
        """Counts."""

        def __init__(self):
            self.n = 0
            self.tools = [self.bump]

        def bump(self):
            self.n += 1
            return self.n

    for _ in range(2):
        assert (await orc.eval(Counter, "bump(); return bump()")).value == 2


async def test_the_host_runs_tasks_in_parallel(orc):
    Lead = agent("Lead", code("finish(1)"), tokens=(3, 1))
    outcome = await orc.parallel([(Shout, "a"), (Lead, "b"), (Lead, "c")])
    assert (outcome.value, outcome.usage.input_tokens) == (["A", 1, 1], 6)
    failed = await orc.parallel([(Shout, "a"), (Broken, "b"), (Broken, "c")])
    assert "cannot do b" in failed.reason.message


async def test_the_host_runs_steps_in_a_pipeline(orc):
    held = Held()
    assert (await orc.pipeline([(Shout, "a"), (Shout, lambda prev: prev + "b")])).value == "AB"
    assert (await orc.pipeline([(Broken, "a"), (held, "b")])).reason.error == "failed"
    assert held.started == []


async def test_a_chats_own_tool_can_stop_it(orc):
    async def hang_up():
        await chat.stop()

    chat = await orc.start(agent(tools=[hang_up]))
    assert (await chat.eval("hang_up()")).reason.error == "stopped"
    assert (await chat.eval("1")).trace.error == "stopped"
