"""Nothing is left held, wherever asyncio's own cancellation interrupts a call."""

import asyncio
import contextvars
import time
from contextlib import asynccontextmanager, closing
from functools import partial

import anyio
import pytest

from orchestrator import Budget, Orchestrator, OrchestratorError, RateLimit
from orchestrator.testing import code
from sandbox import Sandbox, SandboxError
from tests.agents import Echo, Held, agent
from tests.processes import no_guests, until
from tests.store.helpers import sql

SLOTS = 4
LIMIT = RateLimit(max_running_agents=SLOTS)
KEEP = {"rate_limit": LIMIT, "binding_scope": "conversation"}
START_ONE = "id = AgentTool.start_link(Echo, 1).value"
Lead = agent("Lead", code("finish(AgentTool.call(Echo, 1).value)"), agents=[Echo])


@pytest.fixture(params=["no store", "sqlite", "postgres"])
def any_store(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("database")
    return f"sqlite:///{tmp_path}/agents.db" if request.param == "sqlite" else None


async def assert_nothing_is_held(orc, store):
    await no_guests()
    chats = [await orc.start(Echo, rate_limit=LIMIT) for _ in range(SLOTS)]
    assert not await orc.execute(Echo, 1, rate_limit=LIMIT)
    for chat in chats:
        await chat.stop()
    if store:
        assert not sql(store, "SELECT id FROM orchestrator_conversations WHERE owner IS NOT NULL")


@asynccontextmanager
async def leaving_nothing(store):
    async with Orchestrator(store=store) as orc:
        tasks_before = asyncio.all_tasks()
        yield orc
        await until(lambda: asyncio.all_tasks() <= tasks_before)
        await assert_nothing_is_held(orc, store)


async def test_execute(cancel, any_store):
    async with leaving_nothing(any_store) as orc:
        outcome = await cancel.at_each_await(partial(orc.execute, Lead, "go", rate_limit=LIMIT))
        assert outcome.value == 1


async def test_eval_with_a_long_lived_sub_agent(cancel, any_store):
    async with leaving_nothing(any_store) as orc:
        assert await cancel.at_each_await(partial(orc.eval, Lead, START_ONE, rate_limit=LIMIT))


async def test_parallel(cancel, any_store):
    async with leaving_nothing(any_store) as orc:
        call = partial(orc.parallel, [(Echo, 1), (Echo, 2)], rate_limit=LIMIT)
        assert (await cancel.at_each_await(call)).value == [1, 2]


async def test_start(cancel, any_store):
    async with leaving_nothing(any_store) as orc:
        chat = await cancel.at_each_await(partial(orc.start, Echo, rate_limit=LIMIT))
        await chat.stop()


async def test_start_on_the_background_loop(cancel, any_store):
    with closing(Orchestrator(store=any_store)) as orc:
        chat = await cancel.at_each_await(partial(orc.start, Echo, rate_limit=LIMIT))
        await chat.stop()
        await assert_nothing_is_held(orc, any_store)


async def test_resume_with_a_long_lived_sub_agent(cancel, store):
    async with leaving_nothing(store) as orc:
        chat = await orc.start(Lead, **KEEP)
        await chat.eval(START_ONE)
        await chat.stop()
        chat = await cancel.at_each_await(partial(orc.resume, Lead, chat.id))
        assert (await chat.eval("AgentTool.call(id, 2).value")).value == 2
        await chat.stop()


async def test_a_chats_call_counts_only_if_its_turn_began(cancel, any_store):
    turns = set()

    def note_turn(event):
        if event.node.kind == "agent" and "conversation" in event.node.details:
            turns.add(event.node)

    async with Orchestrator(store=any_store, on_event=note_turn) as orc:
        chat = await orc.start(Echo, rate_limit=LIMIT, budget=Budget(max_calls=1000))

        async def two_calls():
            async with asyncio.TaskGroup() as tasks:
                calls = [tasks.create_task(chat.call(n)) for n in range(2)]
            return calls[-1].result()

        [budget] = (await cancel.at_each_await(two_calls)).trace.details["budgets"]
        assert budget["used"] == len(turns)
        await chat.stop()
        await assert_nothing_is_held(orc, any_store)


async def test_a_chat_carries_on_after_each_cancelled_call(cancel, any_store):
    async with leaving_nothing(any_store) as orc:
        chat = await orc.start(agent("Lead", code("finish(kept)"), repeat=True), **KEEP)
        await chat.eval("kept = 42")
        assert (await cancel.at_each_await(partial(chat.call, "go"))).value == 42
        await chat.stop()


async def test_stop(cancel, any_store):
    async with leaving_nothing(any_store) as orc:

        async def busy_chat():
            held = Held()
            chat = await orc.start(agent(agents=[held]), **KEEP)
            await chat.eval("AgentTool.start_link(Held, 'wait')")
            await held.until_waiting()
            return chat

        async def is_stopped(chat):
            assert (await chat.eval("1")).reason.error == "stopped"
            await chat.stop()

        await cancel.at_each_await(lambda chat: chat.stop(), busy_chat, is_stopped)


async def test_a_whole_async_with_block(cancel, store):
    async def block():
        async with Orchestrator(store=store) as orc:
            await orc.start(Echo, rate_limit=LIMIT)

    await cancel.at_each_await(block)
    async with Orchestrator(store=store) as orc:
        await assert_nothing_is_held(orc, store)


async def test_a_sandboxs_run(cancel, language):
    async def double(n):
        await anyio.sleep(0)
        return 2 * n

    async with Sandbox(language, functions={"double": double}) as box:
        await box.run("kept = 21")
        assert (await cancel.at_each_await(partial(box.run, "double(kept)"))).value == 42
    await no_guests()


@pytest.mark.parametrize("head_start", range(6))
async def test_a_sandboxs_async_with_block_while_another_task_runs_a_snippet(cancel, head_start):
    boxes, runs = [], []  # garbage collection would end the guest of a sandbox that is not kept

    async def block():
        async with Sandbox() as box:
            boxes.append(box)
            runs.append(asyncio.create_task(box.run("1")))
            for _ in range(head_start):
                await asyncio.sleep(0)
                time.sleep(0.002)  # the guest answers, and the event loop has yet to notice

    await cancel.at_each_await(block)
    for result in await asyncio.gather(*runs, return_exceptions=True):
        assert isinstance(result, SandboxError) or result.value == 1
    await no_guests()


async def test_a_tool_shares_its_callers_context_variables(orc):
    count = contextvars.ContextVar("count")

    async def add_one():
        count.set(count.get() + 1)
        return count.get()

    count.set(1)
    chat = await orc.start(agent(tools=[add_one]))
    assert [(await chat.eval("add_one()")).value for _ in range(2)] == [2, 3]
    assert count.get() == 3


async def test_a_tools_own_asyncio_timeout_ends_only_its_own_wait(orc):
    async def impatient():
        try:
            async with asyncio.timeout(0):
                await anyio.sleep_forever()
        except TimeoutError:
            return "gave up"

    assert (await orc.eval(agent(tools=[impatient]), "impatient()")).value == "gave up"


async def test_a_chat_that_starts_as_its_orchestrator_closes_does_not_outlive_it(store):
    class SlowToStop(Held):
        async def handle(self, task):
            try:
                await super().handle(task)
            finally:
                with anyio.CancelScope(shield=True):
                    await asyncio.wait([starting])

    slow = SlowToStop()
    with anyio.fail_after(20):
        async with Orchestrator(store=store) as orc:
            running = asyncio.create_task(orc.execute(slow, "wait"))
            await slow.until_waiting()
            starting = asyncio.create_task(orc.start(Echo, rate_limit=LIMIT))
            await asyncio.sleep(0)
    assert (await running).reason.error == "stopped"
    with pytest.raises(OrchestratorError, match="closed"):
        await starting
