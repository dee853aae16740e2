"""A turn can fail while it gets ready to resume. Nothing that it had done is then done again."""

import anyio
import pydantic_ai
import pytest

from orchestrator import Config, Orchestrator, Stream, needs_approval
from orchestrator.events import TextDelta
from orchestrator.testing import code
from tests.agents import agent
from tests.streams import events_of, shown


class Trouble:
    """Makes the user's code fail or hang, once."""

    def __init__(self):
        self.kind, self.has_begun = None, anyio.Event()

    async def __call__(self):
        kind, self.kind = self.kind, None
        if kind:
            self.has_begun.set()
            await anyio.sleep_forever() if kind == "hangs" else 1 / 0

    async def strike(self, kind, stream):
        self.kind = kind
        async with stream:
            await self.has_begun.wait()
            if kind == "raises":
                [event async for event in stream]
        return stream.outcome.reason.error


@pytest.mark.parametrize("kind", ["raises", "hangs"])
@pytest.mark.parametrize("protocol", ["tools", "text"])
@pytest.mark.parametrize("is_stored", [False, True])
async def test_the_next_message_does_not_run_the_snippet_again(
    language, kind, protocol, is_stored, tmp_path
):
    calls, trouble = [], Trouble()

    def charge():
        calls.append("charge")

    def wire():
        calls.append("wire")

    tools = [charge, needs_approval(wire)]

    class Clerk(agent("Clerk", code("charge()\nwire()"), "Nine to five.", tools=tools)):
        async def instructions(self):
            await trouble()

    config = Config(language=language, protocol=protocol, binding_scope="conversation")
    store = f"sqlite:///{tmp_path}/agents.db" if is_stored else None
    async with Orchestrator(config, store=store) as orc:
        chat = await orc.start(Clerk)
        [request] = (await chat.call("Pay.")).pending
        ending = await trouble.strike(kind, Stream(chat.approve, request.id))
        assert (ending, chat.pending) == ("failed" if kind == "raises" else "stopped", [request])
        assert (await chat.call("What are your hours?")).value == "Nine to five."
    assert calls == ["charge"]
    assert "Finished first:\n- charge" in str(Clerk.model.requests[1].messages).replace("\\n", "\n")


async def test_a_listing_of_tools_that_was_cancelled_is_not_used_by_the_next_turn():
    trouble, allowed = Trouble(), [True]

    async def is_allowed(context, tool):
        verdict = allowed[0]
        await trouble()
        return verdict

    toolset = pydantic_ai.FunctionToolset([pydantic_ai.Tool(lambda: 1, name="one")])
    async with Orchestrator() as orc:
        chat = await orc.start(agent(tools=[toolset.filtered(is_allowed)]))
        await trouble.strike("hangs", chat.stream("go"))
        allowed[0] = False
        assert "'one' is not defined" in (await chat.eval("one()")).reason.message


async def test_an_answer_whose_check_fails_is_discarded():
    class Checked(agent("Lead", "Unchecked.")):
        async def check_result(self, result):
            raise ConnectionError

    async with Orchestrator() as orc:
        events, outcome = await events_of(orc.stream(Checked, "go"))
    assert (outcome.reason.error, shown(events, TextDelta)) == ("failed", [])


async def test_a_shutdown_during_the_check_does_not_repeat_the_request(tmp_path):
    trouble, store = Trouble(), f"sqlite:///{tmp_path}/agents.db"

    class Checked(agent("Lead", "Only once.")):
        async def check_result(self, result):
            await trouble()

    trouble.kind = "hangs"
    async with Orchestrator(store=store) as orc:
        await (chat := await orc.start(Checked)).cast("go")
        await trouble.has_begun.wait()
    async with Orchestrator(store=store) as orc:
        chat = await orc.resume(Checked, chat.id)
        assert chat.can_continue and (await chat.continue_turn()).value == "Only once."
        assert not chat.can_continue and len(Checked.model.requests) == 1
