"""`chat.watch` reads a turn that somebody else began, and `chat.steer` adds to one."""

import anyio
import pytest
from pydantic_ai.models.function import FunctionModel

from orchestrator import (
    Budget,
    BudgetExceeded,
    ConfigError,
    Orchestrator,
    OrchestratorError,
    OutcomeError,
    needs_approval,
)
from orchestrator.events import EventsDropped, OutputDelta, TextDelta, ToolStarted
from orchestrator.testing import code
from tests.agents import Echo, agent


class Gate:
    """Holds a snippet, or a model's reply, until the test lets it pass."""

    def __init__(self):
        self._reached, self._open = anyio.Event(), anyio.Event()

    async def hold(self):
        self._reached.set()
        await self._open.wait()

    async def reached(self):
        await self._reached.wait()

    async def release(self):
        self._open.set()


@needs_approval
def pay():
    return "paid"


async def read(chat):
    async with chat.watch() as stream:
        return [event async for event in stream], stream.outcome


def words(events):
    return "".join(each.text for each in events if isinstance(each, TextDelta | OutputDelta))


async def test_late_readers_get_the_whole_turn_and_leaving_cancels_nothing(orc):
    gate, found = Gate(), []
    lead = agent("Lead", ["First.", code("print('a')\nGate.hold()")], "Done.", tools=[gate])
    chat = await orc.start(lead)
    await chat.cast("go")
    await gate.reached()
    async with chat.watch() as early:
        assert type(await anext(early)).__name__ == "AgentStarted"
    async with chat.watch() as one, chat.watch() as other:
        await gate.release()
        for stream in (one, other):
            found.append([event async for event in stream])
            assert stream.outcome.value == "Done."
    assert words(found[0]) == words(found[1]) == "First.a\nDone."
    events, outcome = await read(chat)
    assert (events, outcome.value) == ([], "Done.")


async def test_it_follows_a_call_that_has_only_just_been_made_and_tells_of_its_cancellation(orc):
    gate = Gate()
    chat = await orc.start(agent("Lead", code("Gate.hold()"), tools=[gate]))
    caller = anyio.CancelScope()

    async def call():
        with caller:
            await chat.call("go")

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(call)
        async with chat.watch() as stream:
            async for event in stream:
                if isinstance(event, ToolStarted):
                    caller.cancel()
    assert stream.outcome.reason.error == "stopped"


async def test_what_is_kept_for_a_late_reader_is_bounded(orc, pick):
    gate = Gate()
    loop = pick("for i = 1, 6000 do Gate.reached() end", "for i in range(6000): Gate.reached()")
    gate._reached.set()
    last = Gate()
    chat = await orc.start(agent("Lead", code(f"{loop}\nhold()"), "ok", tools=[gate, last.hold]))
    await chat.cast("go")
    await last.reached()
    async with chat.watch() as stream:
        await last.release()
        events = [event async for event in stream]
    assert len(events) < 10_100 and any(isinstance(each, EventsDropped) for each in events)
    assert stream.outcome.value == "ok"


async def test_a_resumed_chat_gives_its_pause_and_a_refused_call_is_not_a_turn(store):
    lead = agent("Lead", code("finish(pay())"), tools=[pay])
    async with Orchestrator(store=store) as orc:
        chat = await orc.start(lead)
        with pytest.raises(OrchestratorError, match="has had no turn"):
            await read(chat)
        await chat.call("go")
    async with Orchestrator(store=store) as orc:
        chat = await orc.resume(lead, chat.id)
        [request] = (await read(chat))[1].pending
        await chat.approve(request.id)
        with pytest.raises(OrchestratorError, match="no request"):
            await chat.approve(request.id)
        assert (await read(chat))[1].value == "paid"


def said(chat):
    parts = [part for message in chat.messages for part in message.parts]
    return [part.content for part in parts if part.part_kind == "user-prompt"]


@pytest.mark.parametrize("protocol", ["tools", "text"])
async def test_the_model_gets_a_message_before_its_next_request(orc, protocol):
    gate = Gate()
    lead = agent("Lead", code("Gate.hold()"), lambda r: r.last, tools=[gate], protocol=protocol)
    chat = await orc.start(lead)
    await chat.cast("go")
    await gate.reached()
    await chat.steer("In French.")
    assert chat.steering == ["In French."]
    await gate.release()
    assert (await read(chat))[1].value == "In French."
    assert len(lead.model.requests) == 2 and chat.steering == []


async def test_messages_that_come_too_late_begin_the_next_turn(orc):
    gate = Gate()

    async def answer(request):
        await gate.hold()
        return "One."

    chat = await orc.start(agent("Lead", answer, lambda request: request.last, repeat=True))

    async def steer():
        await gate.reached()
        await chat.steer("a")
        await chat.steer("b")
        await gate.release()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(steer)
        assert (await chat.call("go")).value == "One."
    assert (await read(chat))[1].value == "b"
    await chat.steer("c")
    assert (await read(chat))[1].value == "c"
    assert said(chat) == ["go", "a", "b", "c"]


async def test_it_is_stored_and_denies_nothing(store):
    lead = agent("Lead", code("pay()"), lambda request: request.last, tools=[pay])
    async with Orchestrator(store=store) as orc:
        chat = await orc.start(lead)
        await chat.call("go")
        await chat.steer("And a receipt.")
        assert len(chat.pending) == 1
    async with Orchestrator(store=store) as orc:
        chat = await orc.resume(lead, chat.id)
        assert (await chat.approve(chat.pending[0].id)).value == "And a receipt."
    async with Orchestrator(store=store) as orc:
        assert (await orc.resume(lead, chat.id)).steering == []


async def test_one_that_was_stored_begins_a_turn_if_the_resumed_one_ends_without_it(store):
    lead = agent("Lead", code("finish(pay())"), lambda request: request.last, tools=[pay])
    async with Orchestrator(store=store) as orc:
        chat = await orc.start(lead)
        await chat.call("go")
        await chat.steer("And a receipt.")
    async with Orchestrator(store=store) as orc:
        chat = await orc.resume(lead, chat.id)
        assert (await chat.approve(chat.pending[0].id)).value == "paid"
        assert (await read(chat))[1].value == "And a receipt."


async def test_a_message_that_cannot_be_taken_is_refused(orc):
    with pytest.raises(ConfigError, match="no model to steer"):
        await (await orc.start(Echo)).steer("a")
    chat = await orc.start(agent("Lead", "ok"), budget=Budget(max_calls=1))
    with pytest.raises(ConfigError, match="must not be blank"):
        await chat.steer(" ")
    await chat.call("go")
    with pytest.raises(OutcomeError, match="max_calls"):
        await chat.steer("a")
    await chat.stop()
    with pytest.raises(OutcomeError, match="stopped"):
        await chat.steer("a")
    assert chat.steering == []


async def test_a_turn_that_steer_began_streams_to_a_reader_who_comes_after_its_request(orc):
    asked, watched = anyio.Event(), anyio.Event()

    async def words(*_):
        asked.set()
        yield "One "
        await watched.wait()
        yield "two."

    def at_once(*_):
        raise AssertionError("it was not streamed")

    chat = await orc.start(agent(), model=FunctionModel(at_once, stream_function=words))
    await chat.steer("Count.")
    with anyio.fail_after(20):
        await asked.wait()
    async with chat.watch() as stream:
        async for _ in stream.text():
            watched.set()
    assert stream.outcome.value == "One two."


async def test_a_turn_that_nobody_waits_for_logs_its_failure_under_its_own_name(orc, caplog):
    lead = agent("Lead", code("return 1"), "Done.", tokens=(9, 1))
    budget = Budget(max_tokens=1, on_exceeded="raise")
    for send, name in [("steer", "the turn that steer began in"), ("cast", "a cast to")]:
        chat = await orc.start(lead, budget=budget)
        caplog.clear()
        await getattr(chat, send)("go")
        with pytest.raises(BudgetExceeded):
            await read(chat)
        assert caplog.messages == [f"{name} {chat.id} failed"]
