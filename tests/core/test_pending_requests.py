"""A request stays pending until its call has begun, whatever happens on the way to the call."""

import asyncio
import sqlite3
from contextlib import closing
from functools import partial

import anyio
import pydantic_ai
import pytest
import sqlalchemy

from orchestrator import (
    Agent,
    Budget,
    Config,
    HumanTool,
    Orchestrator,
    StoreError,
    Stream,
    delegation,
    needs_approval,
    sequential,
)
from orchestrator.testing import ScriptedModel, code, tool_call
from tests.agents import agent
from tests.processes import both_backends


@pytest.fixture(params=["in memory", "stored"])
def url(request, tmp_path):
    return f"sqlite:///{tmp_path}/agents.db" if request.param == "stored" else None


@pytest.fixture
async def orc(language, url):
    async with Orchestrator(Config(language=language), store=url) as orc:
        yield orc


def above(name, sub_agent, reach="{}", **settings):
    callee = reach.format(getattr(sub_agent, "__name__", None) or sub_agent.name)
    script = code(f"finish(AgentTool.call({callee}, 'pay').value)")
    return agent(name, script, agents=[sub_agent], **settings)


def clerk_with(pay, **settings):
    return agent("Clerk", code("finish(pay(5))"), tools=[needs_approval(pay)], **settings)


def pydantic_ai_clerk(pay):
    model = ScriptedModel(tool_call("pay", cents=5), lambda request: request.last)
    tools = [pydantic_ai.Tool(pay, requires_approval=True)]
    return pydantic_ai.Agent(model, name="Clerk", tools=tools)


def payment(paid):
    async def pay(cents: int):
        paid.append(cents)
        return "paid"

    return pay


TREES = {
    "at the root": clerk_with,
    "below a fresh agent": lambda pay: above("Lead", clerk_with(pay)),
    "below a long-lived agent": lambda pay: above(
        "Lead", clerk_with(pay), "AgentTool.start_link({}).value"
    ),
    "of a pydantic-ai agent": lambda pay: above("Lead", pydantic_ai_clerk(pay)),
}


@pytest.mark.parametrize("tree", TREES)
async def test_a_cancelled_approval_has_either_begun_its_call_or_left_it_pending(orc, url, tree):
    paid = []
    lead = TREES[tree](payment(paid))
    chat = await orc.start(lead)
    [request] = (await chat.call("Pay.")).pending
    # Each attempt is cancelled a few more turns of the event loop later, until one gets through.
    for turns in (int(1.5**n) for n in range(40)):
        approving = asyncio.create_task(chat.approve(request.id))
        for _ in range(turns):
            await asyncio.sleep(0)
        approving.cancel()
        await asyncio.wait([approving])
        if chat.pending != [request]:
            break
        assert (approving.cancelled(), paid) == (True, [])
    assert (turns > 1, paid, chat.pending) == (True, [5], [])


async def test_a_cancellation_while_a_pydantic_ai_call_is_being_saved_loses_nothing(tmp_path):
    paid, approving = [], []

    def cancel_at_the_call(event):
        is_the_call = event.node.kind == "tool" and "only_its_approval" not in event.node.details
        if approving and is_the_call:
            approving.pop().cancel()

    store = f"sqlite:///{tmp_path}/agents.db"
    async with Orchestrator(store=store, on_event=cancel_at_the_call) as orc:
        chat = await orc.start(above("Lead", pydantic_ai_clerk(payment(paid))))
        [request] = (await chat.call("Pay.")).pending
        approving.append(task := asyncio.create_task(chat.approve(request.id)))
        await asyncio.wait([task])
        assert (approving, task.cancelled()) == ([], True)
        if not paid:  # the save may have won the race
            await chat.approve(request.id)
    assert paid == [5]


class Obstacle:
    """Stands in the way of a resumed turn, as its `instructions`."""

    def __init__(self):
        self.kind, self.was_met = None, anyio.Event()

    async def __call__(self):
        if self.kind:
            self.was_met.set()
            await anyio.sleep_forever() if self.kind == "hangs" else 1 / 0

    def before(self, base):
        async def instructions(_):
            await self()

        return type(base.__name__, (base,), {"instructions": instructions})

    async def cancelling(self, call):
        self.kind = "hangs"
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(call)
            await self.was_met.wait()
            tasks.cancel_scope.cancel()
        self.kind = None


@both_backends
@pytest.mark.parametrize("kind", ["hangs", "raises"])
async def test_an_agent_that_cannot_resume_leaves_the_request_pending(orc, url, kind):
    paid, obstacle = [], Obstacle()
    lead = above("Lead", above("Middle", obstacle.before(clerk_with(payment(paid)))))
    chat = await orc.start(lead)
    [request] = (await chat.call("Pay.")).pending
    if kind == "hangs":
        await obstacle.cancelling(partial(chat.approve, request.id))
    else:
        obstacle.kind = kind
        assert "ZeroDivisionError" in (await chat.approve(request.id)).reason.message
        obstacle.kind = None
    assert (chat.pending, paid) == ([request], [])
    if url:
        await chat.stop()
        chat = await orc.resume(lead, chat.id)
        assert chat.pending == [request]
    assert ((await chat.approve(request.id)).value, paid) == ("paid", [5])


async def test_a_denial_gets_past_an_agent_that_cannot_resume(orc):
    obstacle = Obstacle()
    clerk = obstacle.before(clerk_with(payment([])))
    chat = await orc.start(agent(agents=[clerk]))
    [request] = (await chat.eval("finish(AgentTool.call(Clerk, 'pay').ok)")).pending
    obstacle.kind = "raises"
    assert ((await chat.deny(request.id)).value, chat.pending) == (False, [])


async def test_a_cancelled_answer_leaves_the_question_pending(orc):
    obstacle = Obstacle()
    asker = agent("Asker", code("finish(HumanTool.ask('Which?'))"), tools=[HumanTool()])
    chat = await orc.start(obstacle.before(asker))
    [question] = (await chat.call("Ask.")).pending
    await obstacle.cancelling(partial(chat.answer, question.id, "Red."))
    assert (await chat.answer(question.id, "Blue.")).value == "Blue."


@pytest.mark.parametrize("how", ["stop", "close"])
async def test_a_chat_that_ends_on_the_way_to_the_call_leaves_it_pending(language, tmp_path, how):
    paid, obstacle = [], Obstacle()
    lead = above("Lead", obstacle.before(clerk_with(payment(paid))))
    new = partial(Orchestrator, Config(language=language), store=f"sqlite:///{tmp_path}/a.db")
    async with anyio.create_task_group() as tasks, new() as orc:
        chat = await orc.start(lead)
        [request] = (await chat.call("Pay.")).pending
        obstacle.kind = "hangs"
        tasks.start_soon(chat.approve, request.id)
        await obstacle.was_met.wait()
        if how == "stop":
            await chat.stop()
    obstacle.kind = None
    async with new() as orc:
        chat = await orc.resume(lead, chat.id)
        assert chat.pending == [request]
        assert ((await chat.approve(request.id)).value, paid) == ("paid", [5])


async def test_a_call_that_waits_for_a_sequential_tool_has_not_begun(orc):
    paid, is_held, released = [], anyio.Event(), anyio.Event()

    @sequential
    async def pay(cents: int):
        is_held.set()
        await released.wait()
        paid.append(cents)

    chat = await orc.start(clerk_with(pay))
    [request] = (await chat.eval("pay(5)")).pending
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(orc.eval, agent(tools=[pay]), "pay(1)")
        await is_held.wait()
        async with Stream(chat.approve, request.id) as stream:
            async for event in stream:
                if event.node.kind == "tool":
                    break
            await anyio.wait_all_tasks_blocked()
        released.set()
    assert ((await chat.approve(request.id)).ok, paid) == (True, [1, 5])


class Treasurer(Agent):
    """Pays."""

    def __init__(self, pay):
        self._pay = pay

    @delegation
    async def pay(self, cents: int):
        """Pay."""
        return await self._pay(cents)

    async def handle(self, task):
        return task


@pytest.mark.parametrize("tree", [*TREES, "a contract"])
async def test_each_failure_of_the_store_before_the_call_leaves_it_pending(
    language, tmp_path, request, tree
):
    paid, writes_left, path = [], None, tmp_path / "agents.db"

    def fail(connection, cursor, statement, *_):
        nonlocal writes_left
        if writes_left is not None and statement == "BEGIN IMMEDIATE" and not paid:
            writes_left -= 1
            if writes_left < 0:
                raise OSError("the disk is gone")

    hook = (sqlalchemy.Engine, "before_cursor_execute", fail)
    sqlalchemy.event.listen(*hook)
    request.addfinalizer(lambda: sqlalchemy.event.remove(*hook))
    if tree in TREES:
        lead = TREES[tree](payment(paid))
    else:
        script = code("finish(Treasurer.pay(5).value)")
        lead = agent("Lead", script, agents=[needs_approval(Treasurer(payment(paid)))])
    async with Orchestrator(Config(language=language), store=f"sqlite:///{path}") as orc:
        paused = await orc.execute(lead, "Pay.")
        chat = await orc.resume(lead, paused.conversation)
        for attempt in range(20):
            writes_left = attempt
            try:
                outcome = await chat.approve(paused.pending[0].id)
                break
            except StoreError:
                assert (chat.pending, paid) == (paused.pending, [])
            with closing(sqlite3.connect(path)) as database:
                query = "SELECT conversation FROM orchestrator_call_records WHERE call = 'pending'"
                assert (chat.id,) in database.execute(query).fetchall()
    assert (attempt > 0, outcome.value, paid) == (True, "paid", [5])


@pytest.mark.parametrize("tree", TREES)
async def test_a_call_that_is_cut_off_is_said_to_have_perhaps_had_effect(orc, tree):
    has_begun = anyio.Event()

    async def pay(cents: int):
        has_begun.set()
        await anyio.sleep_forever()

    chat = await orc.start(TREES[tree](pay))
    [request] = (await chat.call("Pay.")).pending
    async with Stream(chat.approve, request.id) as stream:
        await has_begun.wait()
    warning = "The approved call to pay was cut off. It had begun, and may have had effect."
    assert (chat.pending, warning in stream.outcome.reason.message) == ([], True)
    *_, node = (node for node in stream.outcome.trace.walk() if node.name == "pay")
    assert (node.status, node.result) == ("cancelled", "It had begun, and may have had effect.")
    assert warning in str(chat.messages)


async def test_a_deadline_that_cuts_a_call_off_says_so_too(orc):
    async def pay(cents: int):
        await anyio.sleep_forever()

    chat = await orc.start(clerk_with(pay), budget=Budget(timeout=1))
    [request] = (await chat.eval("pay(5)")).pending
    reason = (await chat.approve(request.id)).reason
    assert (reason.error, "may have had effect" in reason.message) == ("timeout", True)


async def test_a_message_that_was_queued_before_a_pause_does_not_deny_it(orc, caplog):
    paid, outcomes, is_working, released = [], [], anyio.Event(), anyio.Event()

    async def work():
        is_working.set()
        await released.wait()

    async def send(message):
        outcomes.append(await chat.call(message))

    tools = [work, needs_approval(payment(paid))]
    chat = await orc.start(agent("Clerk", code("work()\nfinish(pay(5))"), tools=tools))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(send, "Pay.")
        await is_working.wait()
        await chat.cast("And this.")
        tasks.start_soon(send, "Thanks.")
        await anyio.wait_all_tasks_blocked()
        released.set()
    paused, refused = sorted(outcomes, key=lambda outcome: outcome.reason.error)
    assert "was sent before the chat paused" in refused.reason.message
    assert f"a cast to {chat.id} was refused" in caplog.text
    assert ((await chat.approve(paused.pending[0].id)).value, paid) == ("paid", [5])


@pytest.mark.parametrize("answers", [False, True])
async def test_a_turn_that_is_resumed_under_a_lower_max_iterations_ends(
    language, tmp_path, answers
):
    paid, step = [], code("x = 1")
    replies = [step, step, step, code("pay(5)"), "Paid." if answers else step]
    clerk = agent("Clerk", *replies, repeat=True, tools=[needs_approval(payment(paid))])
    async with Orchestrator(Config(language=language), store=f"sqlite:///{tmp_path}/a.db") as orc:
        paused = await orc.execute(clerk, "Pay.", answer_at_max_iterations=answers)
        chat = await orc.resume(clerk, paused.conversation, max_iterations=2)
        outcome = await chat.approve(paused.pending[0].id)
    assert (paid, len(clerk.model.requests)) == ([5], 4 + answers)
    assert outcome.value == "Paid." if answers else outcome.reason.error == "reached_max_iterations"
