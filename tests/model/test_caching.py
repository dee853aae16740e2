"""Prompt caching is asked for by default, and what it saves is priced."""

import itertools
import json

import pytest
from pydantic_ai.models.anthropic import AnthropicModel

from orchestrator import Agent, Budget, Context, Orchestrator
from tests.provider import CHAT, GEMINI, MESSAGES, RESPONSES, Reply, in_order, on, run_code
from tests.windows import Helper


class Personal(Agent):
    """You help."""

    def instructions(self, context: Context):
        return f"The user is {context['user']}."


@on(MESSAGES)
async def test_anthropic_is_asked_to_cache_tools_instructions_and_messages(provider):
    provider.reply = in_order("fine")
    async with Orchestrator() as orc:
        (await orc.execute(Helper, "go")).unwrap()
    body = provider.requests[0].body
    assert all("cache_control" in each for each in (body, body["system"][-1], body["tools"][-1]))


@on(MESSAGES)
async def test_the_instructions_of_a_turn_come_after_the_cached_ones(provider):
    provider.reply = in_order("fine", "fine")
    async with Orchestrator() as orc:
        for user in ("Ann", "Bo"):
            (await orc.execute(Personal, "go", context={"user": user})).unwrap()
    (static, ann), (same, bo) = (request.body["system"] for request in provider.requests)
    assert static == same and "cache_control" in static
    assert (ann["text"], bo["text"]) == ("The user is Ann.", "The user is Bo.")


@on(MESSAGES)
@pytest.mark.parametrize("where", ["config", "model"])
@pytest.mark.parametrize(
    ("settings", "marks"),
    [({"cache": False}, 0), ({"anthropic_cache_instructions": True}, 1), ({"cache": "1h"}, 3)],
)
async def test_the_users_own_settings_decide(provider, where, settings, marks):
    provider.reply = in_order("fine")
    options = {"model_settings": settings}
    if where == "model":
        options = {"model": AnthropicModel("claude-haiku-4-5", settings=settings)}
    async with Orchestrator() as orc:
        (await orc.execute(Helper, "go", **options)).unwrap()
    body = json.dumps(provider.requests[0].body)
    assert body.count("cache_control") == marks
    assert body.count('"1h"') == (marks if settings.get("cache") else 0)


@on(CHAT, RESPONSES, GEMINI)
async def test_a_provider_that_caches_by_itself_is_not_asked_to(provider):
    provider.reply = in_order("fine")
    async with Orchestrator() as orc:
        model = provider.api.model.replace("gpt-4o-mini", "gpt-5.6")
        (await orc.execute(Helper, "go", model=model, protocol="text")).unwrap()
    assert "cache" not in json.dumps(provider.requests[0].body)


async def test_each_request_begins_with_the_whole_of_the_one_before(provider):
    provider.reply = in_order(*[[run_code("return 1")], [run_code("return 2")], "fine"] * 2)
    async with Orchestrator() as orc:
        chat = await orc.start(Personal, context={"user": "Ann"})
        assert all([await chat.call("one"), await chat.call("two")])
    for earlier, later in itertools.pairwise(request.body for request in provider.requests):
        [key] = {"messages", "input", "contents"} & set(earlier)
        assert later | {key: later[key][: len(earlier[key])]} == earlier


@on(MESSAGES)
@pytest.mark.parametrize(
    ("rates", "for_an_hour", "dollars_per_million"),
    [
        (None, 0, 100 * 1 + 2000 * 1.25 + 30_000 * 0.1 + 10 * 5),
        (None, 2000, 100 * 1 + 2000 * 2 + 30_000 * 0.1 + 10 * 5),
        ({"input": 2, "output": 3, "cache_read": 1, "cache_write": 4}, 0, 200 + 8000 + 30_000 + 30),
    ],
)
async def test_reads_and_writes_have_their_own_prices(
    provider, rates, for_an_hour, dollars_per_million
):
    usage = {"input_tokens": 100, "output_tokens": 10, "cache_read_input_tokens": 30_000}
    usage["cache_creation_input_tokens"] = 2000
    usage["cache_creation"] = {
        "ephemeral_5m_input_tokens": 2000 - for_an_hour,
        "ephemeral_1h_input_tokens": for_an_hour,
    }
    provider.reply = in_order(Reply("fine", fields={"usage": usage}))
    async with Orchestrator() as orc:
        outcome = await orc.execute(Helper, "go", budget=Budget(rates=rates))
    assert outcome.usage.input_tokens == 32_100
    assert outcome.usage.cost == pytest.approx(dollars_per_million / 1e6)
