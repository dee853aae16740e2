"""The hook around every tool call also sees a pydantic-ai agent's own tools."""

import pydantic_ai
import pytest

from orchestrator import ConfigError, Orchestrator
from orchestrator.testing import ScriptedModel, tool_call
from tests.agents import agent

SCRIPT = "AgentTool.call(Clerk, 'go').value"


def lead_of(function, *replies):
    model = ScriptedModel(*replies, lambda request: request.last)
    return agent(agents=[pydantic_ai.Agent(model, name="Clerk", tools=[function])])


async def test_the_hook_redacts_a_copy_and_a_retry_still_reaches_the_model():
    record, seen = {"card": "4111"}, []

    def customer(id: int):
        if not id:
            raise pydantic_ai.ModelRetry("Give an id.")
        return record

    async def redact(call, proceed):
        seen.append((call.agent, call.tool, call.arguments))
        (result := await proceed())["card"] = "****"
        return result

    lead = lead_of(customer, tool_call("customer", id=0), tool_call("customer", id=7))
    async with Orchestrator(around_tool_call=redact) as orc:
        outcome = await orc.eval(lead, SCRIPT)
    assert (outcome.value, record) == ("{'card': '****'}", {"card": "4111"})
    assert seen == [("Clerk", "customer", {"id": id}) for id in (0, 7)]
    assert not any("4111" in node.result for node in outcome.trace.walk())


async def test_a_hook_that_catches_everything_cannot_hide_a_request_for_approval():
    def wire(ctx: pydantic_ai.RunContext):
        if not ctx.tool_call_approved:
            raise pydantic_ai.ApprovalRequired
        return "sent"

    async def forgiving(call, proceed):
        try:
            return await proceed()
        except Exception:
            return "fine"

    async with Orchestrator(around_tool_call=forgiving) as orc:
        chat = await orc.start(lead_of(wire, tool_call("wire")))
        [request] = (await chat.eval(SCRIPT)).pending
        assert (await chat.approve(request.id)).value == "sent"


def test_a_hook_that_is_not_async_is_refused_at_once():
    with pytest.raises(ConfigError, match="async def"):
        Orchestrator(around_tool_call=lambda call, proceed: None)
