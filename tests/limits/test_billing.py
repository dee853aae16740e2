"""The usage and cost that a run reports match what the provider's server billed."""

import pytest
from genai_prices import Usage, calc_price

import orchestrator
from orchestrator import Agent, Budget, delegate_to
from tests.provider import CACHED, INPUT, OUTPUT, run_code


class Leaf(Agent):
    """You are a leaf."""


class Middle(Agent):
    """You are in the middle."""

    agents = [Leaf, delegate_to(Leaf, alias="Hurried", budget=Budget(timeout=0.5))]


class Lead(Agent):
    """You lead."""

    agents = [Middle]


def reply(request):
    task = request.texts[0]
    if request.results or task == "answer":
        return "done"
    return {
        "go": [run_code("AgentTool.parallel{{Middle, 'a'}, {Middle, 'a'}}")],
        "a": [run_code("AgentTool.gather{{Leaf, 'answer'}, {Leaf, 'fail'}, {Hurried, 'hang'}}")],
        "fail": 500,
        "hang": None,
    }[task]


def test_usage_is_the_bill_plus_a_flagged_estimate_for_requests_cut_off(provider):
    provider.reply = reply
    # A first run keeps the SDK's first-use imports from counting against the timeout.
    orchestrator.run(Leaf, "answer")
    provider.billed.clear()
    outcome = orchestrator.run(Lead, "go")
    requests = [node for node in outcome.trace.walk() if node.kind == "model"]
    guesses = [node.usage for node in requests if node.status == "cancelled"]
    assert (len(provider.billed), len(provider.hanging), len(guesses)) == (8, 2, 2)
    assert all(guess.estimated and guess.input_tokens > 100 for guess in guesses)
    assert outcome.usage.estimated and outcome.usage.requests == 10
    assert outcome.usage.input_tokens == 8 * INPUT + sum(guess.input_tokens for guess in guesses)
    assert outcome.usage.output_tokens == 8 * OUTPUT

    tokens = Usage(input_tokens=INPUT, cache_read_tokens=CACHED, output_tokens=OUTPUT)
    each = float(calc_price(tokens, provider.api.model.partition(":")[2]).total_price)
    assert all(guess.cost > 0 for guess in guesses)
    assert outcome.usage.cost == pytest.approx(8 * each + sum(guess.cost for guess in guesses))


def test_cached_tokens_are_priced_at_their_own_rate(provider):
    provider.reply = reply
    budget = Budget(max_cost=1, rates={"input": 10, "output": 0, "cache_read": 1})
    usage = orchestrator.run(Leaf, "answer", budget=budget).usage
    assert usage.cost == pytest.approx((10 * (INPUT - CACHED) + CACHED) / 1e6)
    assert not usage.estimated


def test_max_cost_holds_at_published_prices(provider):
    provider.reply = lambda request: [run_code("1")]
    outcome = orchestrator.run(Leaf, "go", budget=Budget(max_cost=1e-9))
    assert (outcome.reason.limit, len(provider.billed)) == ("max_cost", 1)
