"""With `answer_at_max_iterations`, an agent that has no steps left is asked for its answer."""

import pytest
from pydantic import BaseModel

from orchestrator import Budget, Orchestrator
from orchestrator.testing import code, tool_call
from tests.agents import agent
from tests.provider import Call, in_order, run_code
from tests.windows import Helper

LAST = {"max_iterations": 2, "answer_at_max_iterations": True}
STEP = code("n = 1")


class Total(BaseModel):
    total: int


@pytest.mark.parametrize(
    ("protocol", "returns", "reply", "tools", "how"),
    [
        ("tools", None, "About 3.", [], "as text"),
        ("text", None, "About 3.", [], "as text"),
        ("tools", Total, tool_call("final_result", total=3), ["final_result"], "final_result"),
        ("text", Total, '```\n{"total": 3}\n```', [], "as JSON"),
    ],
)
async def test_it_answers_from_what_it_has(orc, protocol, returns, reply, tools, how):
    lead = agent("Lead", STEP, STEP, reply, returns=returns, protocol=protocol, **LAST)
    outcome = await orc.execute(lead, "go")
    assert outcome.unwrap() == (Total(total=3) if returns else "About 3.")
    assert outcome.trace.details["reached_max_iterations"] is True
    assert [node.kind for node in outcome.trace.children].count("snippet") == 2
    last = lead.model.requests[-1]
    assert last.tools == tools and "no steps left" in last.last and how in last.last


@pytest.mark.parametrize(
    ("protocol", "returns", "reply", "why"),
    [
        ("tools", None, code("finish(1)"), "asked for another step"),
        ("text", None, code("finish(1)"), "asked for another step"),
        ("tools", Total, [STEP, tool_call("final_result", total=3)], "asked for another step"),
        ("tools", None, "", "was empty"),
        ("tools", Total, tool_call("final_result", total="many"), "total"),
    ],
)
async def test_any_other_reply_ends_the_turn_and_the_chat_goes_on(
    orc, protocol, returns, reply, why
):
    replies = [STEP, STEP, reply, '{"total": 1}']
    lead = agent("Lead", *replies, returns=returns, protocol=protocol, **LAST)
    chat = await orc.start(lead)
    outcome = await chat.call("go")
    assert outcome.reason.error == "reached_max_iterations" and why in outcome.reason.message
    assert [node.kind for node in outcome.trace.children].count("snippet") == 2
    assert (await chat.call("again")).ok and "tool_choice" not in lead.model.requests[-1].settings


async def test_the_agents_own_check_still_applies(orc):
    lead = agent("Lead", STEP, STEP, "About 3.", **LAST)
    lead.check_result = lambda self, answer: "be exact"
    reason = (await orc.execute(lead, "go")).reason
    assert reason.error == "reached_max_iterations" and "be exact" in reason.message


async def test_a_spent_budget_allows_no_last_request(orc):
    lead = agent("Lead", STEP, STEP, "About 3.", tokens=(5, 5), **LAST)
    outcome = await orc.execute(lead, "go", budget=Budget(max_tokens=20))
    assert outcome.reason.error == "budget_exceeded" and len(lead.model.requests) == 2


async def test_a_provider_still_gets_the_tools_but_may_not_call_them(provider):
    provider.reply = in_order([run_code("n = 1")], [run_code("n = 2")], "About 3.")
    async with Orchestrator() as orc:
        assert (await orc.execute(Helper, "go", **LAST)).unwrap() == "About 3."
    first, _, last = (request.body for request in provider.requests)
    assert last["tools"] == first["tools"]
    assert "none" in str(last.get("tool_choice") or last["toolConfig"]).lower()


async def test_a_provider_may_call_only_final_result(provider):
    class Adder(Helper):
        returns = Total

    answer = [Call("final_result", '{"total": 3}')]
    provider.reply = in_order([run_code("n = 1")], [run_code("n = 2")], answer)
    async with Orchestrator() as orc:
        assert (await orc.execute(Adder, "go", **LAST)).unwrap() == Total(total=3)
    body = provider.requests[-1].body
    choice = str(body.get("tool_choice") or body["toolConfig"])
    allowed = choice if "final_result" in choice else str(body["tools"])
    assert "final_result" in allowed and "run_code" not in allowed
