"""A worker serves the pydantic-ai agents at the top level of its file."""

import pydantic_ai
from pydantic_ai import RunContext

from orchestrator import Orchestrator, delegate_to
from orchestrator.testing import ScriptedModel, tool_call
from tests.agents import agent
from tests.temporal.fleet import workers_on

replies = tool_call("wire", amount=5), lambda request: request.last
payer = pydantic_ai.Agent(ScriptedModel(*replies, tokens=(3, 1)), name="Payer", deps_type=str)
unnamed = pydantic_ai.Agent()


@payer.tool(requires_approval=True)
def wire(ctx: RunContext[str], amount: int) -> str:
    return f"sent {amount} for {ctx.deps}"


async def test_its_deps_approvals_and_usage_cross_a_queue(temporal, tmp_path):
    store = f"sqlite:///{tmp_path}/agents.db"
    lead = agent(agents=[delegate_to(payer, queue="payments")])
    with workers_on(temporal, store, "payments", file=__file__):
        async with Orchestrator(temporal=temporal, store=store) as orc:
            chat = await orc.start(lead, context={"deps": "Acme"})
            [request] = (await chat.eval("finish(AgentTool.call(Payer, 'pay').value)")).pending
            assert (await chat.approve(request.id)).value == "sent 5 for Acme"
    assert (chat.usage.requests, chat.usage.tokens) == (2, 8)
    assert not payer.model.requests
