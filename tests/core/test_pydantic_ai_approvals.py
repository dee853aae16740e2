"""The calls that a pydantic-ai sub-agent defers: those that need approval, and the others."""

import anyio
import pydantic_ai
import pytest
from pydantic_ai import ApprovalRequired, CallDeferred, DeferredToolRequests, RunContext
from pydantic_ai.capabilities import HandleDeferredToolCalls

from orchestrator import Orchestrator, needs_approval
from orchestrator.testing import ScriptedModel, code, tool_call
from tests.agents import agent

CALL = "finish(AgentTool.call(Clerk, 'pay').value)"
WIRE = tool_call("wire", amount=5)


def results_in(request):
    return sorted(str(part.content) for part in request.messages[-1].parts)


def clerk(effects, *calls, **options):
    """Make an agent that makes these calls in one reply, and then answers with their results."""
    model = ScriptedModel(list(calls), lambda request: " | ".join(results_in(request)))
    sub = pydantic_ai.Agent(model, name="Clerk", **options)

    @sub.tool_plain
    def look_up() -> str:
        effects.append("looked up")
        return "found"

    @sub.tool_plain(requires_approval=True)
    def wire(amount: int) -> str:
        effects.append(amount)
        return f"sent {amount}"

    @sub.tool
    def refund(ctx: RunContext) -> str:
        if not ctx.tool_call_approved:
            raise ApprovalRequired
        effects.append("refunded")
        return "refunded"

    @sub.tool_plain
    def ask_the_browser() -> str:
        raise CallDeferred

    return sub


@pytest.mark.parametrize("output_type", [str, [str, DeferredToolRequests]])
async def test_a_call_that_requires_approval_pauses_the_tree(orc, output_type):
    sub = clerk(effects := [], WIRE, tool_call("look_up"), output_type=output_type)
    chat = await orc.start(agent(agents=[sub]))
    [request] = (await chat.eval(CALL)).pending
    assert (request.agent, request.tool, request.arguments) == ("Clerk", "wire", {"amount": 5})
    assert effects == ["looked up"]
    assert (await chat.approve(request.id)).value == "found | sent 5"
    assert effects == ["looked up", 5] and len(sub.model.requests) == 2


async def test_each_call_of_a_reply_gets_its_own_decision(orc):
    sub = clerk(effects := [], WIRE, tool_call("wire", amount=6), tool_call("refund"))
    chat = await orc.start(agent(agents=[sub]))
    five, six, refund = (await chat.eval(CALL)).pending
    assert (await chat.deny(five.id, "too much")).pending == [six, refund]
    assert (await chat.approve(refund.id)).pending == [six]
    told = (await chat.approve(six.id)).value
    assert told == "A person denied the call to wire: too much | refunded | sent 6"
    assert sorted(effects, key=str) == [6, "refunded"]


async def test_on_approval_answers_in_place():
    sub = clerk(effects := [], WIRE, tool_call("wire", amount=500))
    async with Orchestrator(on_approval=lambda request: request.arguments["amount"] < 100) as orc:
        outcome = await orc.eval(agent(agents=[sub]), CALL)
    assert outcome.value == "The host denied the call to wire. | sent 5" and effects == [5]


async def test_the_agents_own_handler_is_asked_first(orc):
    own = HandleDeferredToolCalls(lambda ctx, requests: requests.build_results(approve_all=True))
    outcome = await orc.eval(agent(agents=[clerk([], WIRE, capabilities=[own])]), CALL)
    assert outcome.value == "sent 5"


async def test_below_a_cast_the_call_is_denied(orc):
    sub = clerk(effects := [], WIRE)
    script = "id = AgentTool.start_link(Clerk, 'pay').value\nAgentTool.call(id, 'and?')"
    await orc.eval(agent(agents=[sub]), script)
    assert "nobody waits for a cast" in sub.model.requests[1].last and not effects


async def test_a_new_message_gives_up_the_call_that_waits(orc):
    sub = clerk(effects := [], WIRE)
    chat = await orc.start(agent(agents=[sub]), binding_scope="conversation")
    await chat.eval("id = AgentTool.start_link(Clerk).value")
    assert (await chat.eval("AgentTool.call(id, 'pay')")).pending
    outcome = await chat.eval("finish(AgentTool.call(id, 'never mind').value)")
    assert "it was not made" in outcome.value and "never mind" in outcome.value and not effects


async def test_a_call_that_is_deferred_to_the_caller_fails_the_turn(orc):
    sub = clerk([], tool_call("ask_the_browser"), output_type=[str, DeferredToolRequests])
    outcome = await orc.eval(agent(agents=[sub]), "finish(AgentTool.call(Clerk, 'go').reason)")
    assert outcome.value["error"] == "failed"
    assert "Clerk deferred its call to ask_the_browser" in outcome.value["message"]


async def test_needs_approval_covers_each_of_its_tasks(orc):
    sub = clerk([], tool_call("look_up"))
    chat = await orc.start(agent(agents=[needs_approval(sub)]))
    [request] = (await chat.eval(CALL)).pending
    assert (request.tool, request.arguments) == ("Clerk", {"task": "pay"})
    assert not sub.model.requests
    assert (await chat.approve(request.id)).value == "found"


async def test_an_approval_is_not_counted_as_a_finished_call():
    started = anyio.Event()
    payer = pydantic_ai.Agent(ScriptedModel(tool_call("wire")), name="Payer")

    @payer.tool_plain(requires_approval=True)
    async def wire():
        started.set()
        await anyio.sleep_forever()

    lead = agent("Lead", code("AgentTool.call(Payer, 'go')"), "Sorry.", agents=[payer])
    async with Orchestrator(on_approval=lambda request: True) as orc:
        async with (chat := await orc.start(lead)).stream("Pay."):
            await started.wait()
        told = str(chat.messages)
    assert "Stopped unfinished" in told and "had already finished" not in told
