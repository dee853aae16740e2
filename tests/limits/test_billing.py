"""The usage and cost that a run reports match what the provider's server billed."""

from contextlib import suppress

import pytest
from genai_prices import Usage, calc_price
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.messages import ModelResponse
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel

import orchestrator
from orchestrator import (
    Agent,
    Budget,
    BudgetExceeded,
    ConfigError,
    Context,
    delegate_to,
    register_rates,
)
from orchestrator.testing import ScriptedModel, code
from tests.provider import CACHED, CHAT, INPUT, MESSAGES, OUTPUT, Reply, on, run_code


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


@pytest.mark.parametrize("body", [b'{"id": "c", "choi', b"<html>", b"[]"])
def test_a_body_that_cannot_be_read_is_charged_as_an_estimate(provider, body):
    provider.reply = lambda request: body
    # With a small `max_tokens`, no SDK asks for a stream.
    outcome = orchestrator.run(Leaf, "go", model_settings={"max_tokens": 99, "max_retries": 0})
    assert not outcome.ok and outcome.usage.requests == len(provider.billed)
    assert outcome.usage.estimated and outcome.usage.input_tokens > 100 and outcome.usage.cost > 0


@pytest.mark.parametrize("usage", ["zeros", "none"])
def test_a_reply_that_reports_no_tokens_is_charged_as_an_estimate(provider, usage):
    zeros = provider.api.zero_usage
    fields = zeros if usage == "zeros" or provider.api is MESSAGES else dict.fromkeys(zeros)
    provider.reply = lambda request: Reply("x" * 400, fields=fields)
    usage = orchestrator.run(Leaf, "go").usage
    assert (usage.estimated, usage.output_tokens) == (True, 100)
    assert usage.input_tokens > 100 and usage.cost > 0


@on(CHAT)
def test_the_cost_that_a_provider_reports_is_used_unless_rates_are_given(provider):
    # The SDK is slow to import, and most processes that collect this file do not need it.
    from openai import AsyncOpenAI
    from pydantic_ai.models.openrouter import OpenRouterModel
    from pydantic_ai.providers.openrouter import OpenRouterProvider

    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15, "cost": 0.02}
    provider.reply = lambda request: Reply("done", fields={"usage": usage, "provider": "Acme"})
    router = OpenRouterProvider(openai_client=AsyncOpenAI(base_url=f"{provider.url}/v1"))
    model = OpenRouterModel("acme/new", provider=router)
    assert orchestrator.run(Leaf, "go", model=model).usage.cost == 0.02
    budget = Budget(rates={"input": 1, "output": 0})
    assert orchestrator.run(Leaf, "go", model=model, budget=budget).usage.cost == 10 / 1e6


def priced(name, dollars, *replies):
    """Make a model that costs this many dollars for each request."""
    register_rates(f"scripted:{name}", input=dollars, output=0)
    return ScriptedModel(*replies, repeat=True, tokens=(1_000_000, 0), name=name)


def is_poor(response: ModelResponse) -> bool:
    return response.text == "poor"


class Counting(WrapperModel):
    calls = 0

    async def request(self, *arguments):
        self.calls += 1
        return await super().request(*arguments)


@pytest.mark.parametrize("wrap", [lambda model: model, Counting, FallbackModel])
def test_max_cost_holds_at_the_price_of_the_fallback_that_answered(wrap):
    down = priced("down", 100, ModelHTTPError(500, "down"))
    model = wrap(FallbackModel(down, priced("spare", 2, code("return 1"))))
    outcome = orchestrator.run(Leaf, "go", model=model, budget=Budget(max_cost=3))
    assert (outcome.reason.limit, outcome.usage.requests, outcome.usage.cost) == ("max_cost", 2, 4)


def test_a_wrapper_around_fallbacks_keeps_its_state_and_its_models():
    fallbacks = FallbackModel(only := ScriptedModel("done"))
    model = Counting(fallbacks)
    assert all(orchestrator.run(Leaf, "go", model=model) for _ in range(2))
    assert model.calls == 2 and model.wrapped is fallbacks and fallbacks.models[0] is only


def test_max_cost_is_refused_if_any_fallback_has_no_price():
    model = Counting(FallbackModel(priced("known", 1, "done"), ScriptedModel(name="unlisted")))
    with pytest.raises(ConfigError, match="'scripted:unlisted' has no known price"):
        orchestrator.run(Leaf, "go", model=model, budget=Budget(max_cost=1))


@pytest.mark.parametrize(
    ("second", "error", "cost"),
    [("good", None, 11), ("poor", "model_error", 11), (KeyError(), "model_error", 1)],
)
def test_a_rejected_response_is_charged_however_the_request_ends(second, error, cost):
    models = priced("small", 1, "poor"), priced("large", 10, second)
    outcome = orchestrator.run(Leaf, "go", model=FallbackModel(*models, fallback_on=is_poor))
    assert (outcome.reason and outcome.reason.error, outcome.usage.cost) == (error, cost)


def test_a_spent_budget_stops_the_fallbacks_even_if_they_take_any_error():
    models = priced("small", 1, "poor"), priced("large", 10, "good")
    model = FallbackModel(*models, fallback_on=[is_poor, Exception])
    outcome = orchestrator.run(Leaf, "go", model=model, budget=Budget(max_cost=1))
    assert (outcome.reason.limit, models[1].requests) == ("max_cost", [])
    with pytest.raises(BudgetExceeded):
        orchestrator.run(Leaf, "go", model=model, budget=Budget(max_cost=1, on_exceeded="raise"))


def test_after_a_cost_that_is_unknown_a_max_cost_admits_no_more():
    def translate(context: Context):
        with suppress(ConfigError):
            context.add_usage(input_tokens=10**9)

    class Translator(Agent):
        """You translate."""

        tools = [translate]

    model = priced("cheap", 0.01, code("translate()"))
    reason = orchestrator.run(Translator, "go", model=model, budget=Budget(max_cost=1)).reason
    assert (reason.limit, len(model.requests)) == ("max_cost", 1)
    assert "no known price" in reason.message
