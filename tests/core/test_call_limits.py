"""`tool(..., max_calls=)` bounds a tool's calls in one turn of the root agent."""

import anyio
import pydantic_ai
import pytest

from orchestrator import Config, Orchestrator, needs_approval, tool
from orchestrator.testing import ScriptedModel, code, tool_call
from tests.agents import agent

TRY = "def attempt(n):\n    try: return send(n)\n    except Exception as error: return str(error)\n"


@pytest.fixture
def sent():
    return []


@pytest.fixture
def send(sent):
    async def send(n: int):
        await anyio.lowlevel.checkpoint()
        sent.append(n)
        return "sent"

    return send


async def test_the_call_past_it_can_be_caught_and_the_next_turn_starts_anew(orc, send, sent, pick):
    chat = await orc.start(agent(tools=[tool(send, max_calls=2)]))
    script = pick(
        "send(1) send(2) return tostring(select(2, pcall(send, 3)))",
        f"{TRY}[*map(attempt, (1, 2, 3))][2]",
    )
    for _ in range(2):
        assert "send may run only 2 times" in (await chat.eval(script)).value
    assert sent == [1, 2, 1, 2]


async def test_it_is_exact_over_a_whole_tree_of_concurrent_calls(store, send, sent):
    tools = [tool(send, max_calls=7)]
    sub = agent("Sub", code(f"{TRY}finish(parallel_map(attempt, range(5)))"), tools=tools)
    script = f"{TRY}attempt(9)\n[r.value for r in AgentTool.gather([(Sub, 'go')] * 4)]"
    async with Orchestrator(Config(language="python"), store=store) as orc:
        outcome = await orc.eval(agent(tools=tools, agents=[sub]), script)
    assert len(sent) == 7 and sum(each.count("sent") for each in outcome.value) == 6


async def test_it_holds_across_pauses_and_a_denied_call_does_not_count(store, send, sent):
    guarded = needs_approval(tool(send, max_calls=2), when=lambda call: call["n"] > 0)
    sub = agent("Sub", code(f"{TRY}finish([*map(attempt, range(5))])"), tools=[guarded])
    lead, config = agent(agents=[sub]), Config(language="python")
    async with Orchestrator(config, store=store) as orc:
        id = (await orc.eval(lead, "AgentTool.call(Sub, 'go').value")).conversation
    for decision in ("deny", "approve"):
        async with Orchestrator(config, store=store) as orc:
            chat = await orc.resume(lead, id)
            outcome = await getattr(chat, decision)(chat.pending[0].id)
    assert sent == [0, 2] and "max_calls" in outcome.value[3] and "max_calls" in outcome.value[4]


async def test_the_functions_of_one_entry_share_it(orc):
    class Mail:
        def send(self): ...
        def forward(self): ...

    lead = agent(tools=[tool(Mail(), max_calls=2)])
    outcome = await orc.eval(lead, "Mail.send()\nMail.forward()\nMail.forward()")
    assert (outcome.reason.line, "Mail may run only 2" in outcome.reason.message) == (3, True)


async def test_a_pydantic_ai_agent_shares_it(orc, send, sent):
    limited = tool(send, max_calls=2)
    model = ScriptedModel(tool_call("send", n=2), tool_call("send", n=3), lambda r: r.last)
    sub = pydantic_ai.Agent(model, tools=[limited], name="Sub")
    script = "send(1)\nfinish(AgentTool.call(Sub, 'go').value)"
    outcome = await orc.eval(agent(tools=[limited], agents=[sub]), script)
    assert sent == [1, 2] and "max_calls" in outcome.value
