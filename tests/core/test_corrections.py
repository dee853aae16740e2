"""A person can correct a call as they approve it, or approve its tool for the whole turn."""

import pydantic_ai
import pytest
from mcp.server import MCPServer

from orchestrator import Agent, Config, ConfigError, Orchestrator, delegation, needs_approval, tool
from orchestrator.mcp import MCPTools
from orchestrator.testing import ScriptedModel, code, tool_call
from tests.agents import Echo, agent
from tests.store.helpers import one_store_for_each_language


@pytest.fixture
def paid():
    return []


@pytest.fixture
def wire(paid):
    def wire(to: str, amount: int) -> str:
        paid.append((to, amount))
        return f"sent {amount}"

    return wire


def from_a_server(wire):
    (server := MCPServer("bank")).tool()(wire)
    return MCPTools("Bank", server)


@pytest.mark.parametrize(
    ("entry", "name"),
    [(lambda f: f, "wire"), (pydantic_ai.Tool, "wire"), (from_a_server, "Bank.wire")],
)
@one_store_for_each_language
async def test_corrections_are_validated_first_and_the_model_and_the_trace_have_them(
    store, language, wire, paid, entry, name
):
    tools = [needs_approval(entry(wire))]
    clerk = agent(
        "Clerk", code(f"{name}('Acme', 100)\nfinish('Paid 100.')"), "Paid 40.", tools=tools
    )
    lead = agent(agents=[clerk])
    async with Orchestrator(Config(language=language), store=store) as orc:
        paused = await orc.eval(lead, "finish(AgentTool.call(Clerk, 'go').value)")
        chat, [request] = await orc.resume(lead, paused.conversation), paused.pending
        for wrong in ({"amount": "lots"}, {"amont": 40}):
            with pytest.raises(ConfigError, match=r"cannot be used: (?s:.*)amo"):
                await chat.approve(request.id, arguments=wrong, for_turn=True)
            assert chat.pending == [request] and not paid
        outcome = await chat.approve(request.id, arguments=request.arguments | {"amount": 40})
    assert (outcome.value, paid) == ("Paid 40.", [("Acme", 40)])
    assert f'your call to {name}, which ran with {{"amount": 40}}' in clerk.model.requests[1].last
    [call] = [node for node in outcome.trace.walk() if node.kind == "tool"]
    assert (call.input, call.details["corrected"]) == ('["Acme", 100]', '{"amount": 40}')


async def test_an_answer_that_is_the_calls_own_result_stands(orc, wire):
    chat = await orc.start(
        agent("Lead", code("finish(wire('A', 9))"), tools=[needs_approval(wire)])
    )
    [request] = (await chat.call("go")).pending
    assert (await chat.approve(request.id, arguments={"amount": 4})).value == "sent 4"
    assert "A person changed your call" in str(chat.messages)


class Payer(Agent):
    """Pays."""

    @delegation
    def pay(self, to: str, amount: int):
        """Pay someone."""
        return f"{amount} to {to}"

    async def handle(self, task):
        return task


async def test_a_task_and_a_contracts_arguments_can_be_corrected(orc):
    replies = tool_call("Payer_pay", to="A", amount=9), lambda request: request.last
    chat = await orc.start(agent("Lead", *replies, agents=[*map(needs_approval, (Payer, Echo))]))
    [request] = (await chat.call("go")).pending
    with pytest.raises(ConfigError, match="amount"):
        await chat.approve(request.id, arguments={"amount": "lots"})
    told = (await chat.approve(request.id, arguments={"amount": 4})).value
    assert told.startswith("A person changed") and told.endswith("4 to A")
    [request] = (await chat.eval("finish(AgentTool.call(Echo, 'a').value)")).pending
    assert (await chat.approve(request.id, arguments={"task": "b"})).value == "b"


async def test_a_pydantic_ai_agents_own_call_cannot_be(orc, wire, paid):
    model = ScriptedModel(tool_call("wire", to="A", amount=9), "done")
    sub = pydantic_ai.Agent(
        model, tools=[pydantic_ai.Tool(wire, requires_approval=True)], name="Sub"
    )
    chat = await orc.start(agent(agents=[sub]))
    [request] = (await chat.eval("finish(AgentTool.call(Sub, 'go').value)")).pending
    with pytest.raises(ConfigError, match="deny it with a reason"):
        await chat.approve(request.id, arguments={"amount": 4})
    assert (await chat.approve(request.id)).value == "done" and paid == [("A", 9)]


async def test_one_approval_covers_that_tools_calls_until_the_turn_ends(store, wire, paid):
    tools = [needs_approval(wire), needs_approval(tool(lambda: 1, name="close"))]
    sub = agent("Sub", code("finish(wire('sub', 0))"), tools=tools)
    lead, config = agent(tools=tools, agents=[sub]), Config(language="python")
    script = "parallel_map(lambda n: wire('a', n), range(40))\nclose()\nAgentTool.call(Sub, 'go')"
    async with Orchestrator(config, store=store) as orc:
        chat = await orc.start(lead)
        first = await chat.eval(script)
        second = await chat.approve(first.pending[0].id, for_turn=True)
    assert [each.tool for each in second.pending] == ["close"] and len(paid) == 40
    async with Orchestrator(config, store=store) as orc:
        chat = await orc.resume(lead, chat.id)
        assert (await chat.approve(chat.pending[0].id)).ok and len(paid) == 41
        assert (await chat.eval("wire('a', 1)")).pending


async def test_it_does_not_cover_a_source_that_was_read_afterwards(orc, wire, paid):
    chat = await orc.start(
        agent(tools=[needs_approval(wire), tool(lambda: "", name="inbox", untrusted=True)])
    )
    first = await chat.eval("wire('a', 1)\nwire('a', 2)\ninbox()\nwire('a', 3)\nwire('a', 4)")
    [request] = (await chat.approve(first.pending[0].id, for_turn=True)).pending
    assert request.exposed_by == ["inbox"] and len(paid) == 2
    assert (await chat.approve(request.id, for_turn=True)).ok and len(paid) == 4


async def test_a_decision_that_failed_approves_nothing(orc, wire, paid):
    chat = await orc.start(agent(tools=[needs_approval(wire)]))
    [request] = (await chat.eval("wire('a', 1)\nwire('a', 2)")).pending
    with pytest.raises(ConfigError):
        await chat.approve(request.id, arguments={"to": []}, for_turn=True)
    assert (await chat.approve(request.id)).pending and len(paid) == 1
