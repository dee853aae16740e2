"""Each provider's refusal of a long prompt, through its real SDK."""

import json

import pytest
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.models.fallback import FallbackModel

from orchestrator import Orchestrator
from orchestrator.testing import ScriptedModel
from tests.provider import MESSAGES, Failure, Reply, in_order, name_of, on, run_code
from tests.windows import REFUSALS, Helper, facts_in, message, serve_with_window, small_model

every_wording = pytest.mark.parametrize(
    ("provider", "words"),
    REFUSALS,
    indirect=["provider"],
    ids=[f"{name_of(api)}-{number}" for number, (api, _) in enumerate(REFUSALS)],
)


@every_wording
async def test_a_refused_prompt_is_compacted_and_its_size_is_remembered(provider, words):
    def reply(request):
        is_new = len(provider.billed) % 3 == 0
        return [run_code("print(string.rep('x', 900))")] if is_new else "fine"

    refused = serve_with_window(provider, 4000, words, reply)
    async with Orchestrator() as orc:
        chat = await orc.start(Helper)
        for number in range(24):
            assert (await chat.call(message(number, 150))).unwrap() == "fine"
    assert len(refused) == 1
    assert len(facts_in(json.dumps(provider.requests[-1].body)).split()) == 24
    assert sum(each.instructions.startswith("You summarise") for each in provider.requests) > 1


@every_wording
async def test_a_message_that_can_never_fit_costs_one_refusal_and_one_turn(provider, words):
    refused = serve_with_window(provider, 4000, words)
    async with Orchestrator() as orc:
        chat = await orc.start(Helper)
        before, huge, after = [await chat.call(message(1, size)) for size in (5, 9000, 5)]
    assert before.ok and after.ok and len(refused) == 1 and len(provider.requests) == 3
    assert huge.reason.allowed == (4000 if "{" in words else None)
    assert words[:20] in huge.reason.message.replace("\\'", "'")


@on(MESSAGES)
async def test_a_refusal_inside_a_stream_is_recognised(provider):
    error = {
        "type": "invalid_request_error",
        "message": "prompt is too long: 90 tokens > 9 maximum",
    }
    refusal = Reply("", events=lambda events: [{"type": "error", "error": error}])
    provider.reply = in_order(refusal)
    async with Orchestrator() as orc:
        reason = (await orc.execute(Helper, "go", model_settings={"max_tokens": 60_000})).reason
    assert (reason.limit, reason.allowed) == ("context_window", 9)


@on(MESSAGES)
async def test_a_body_that_is_too_large_fails_only_its_own_turn(provider):
    error = {"type": "request_too_large", "message": "Request exceeds the maximum size"}
    provider.reply = in_order(Failure(413, body={"type": "error", "error": error}), "fine")
    async with Orchestrator() as orc:
        chat = await orc.start(Helper)
        assert (await chat.call(message(1))).reason.limit == "context_window"
        assert (await chat.call("Hello?")).ok and "#1" not in str(provider.requests[-1].texts)


@on(MESSAGES)
async def test_a_published_window_needs_no_refusal(provider):
    refused = serve_with_window(provider, 200_000, "prompt is too long")
    async with Orchestrator() as orc:
        chat = await orc.start(Helper)
        assert all([await chat.call(message(number, 20_000)) for number in range(8)])
    assert not refused and len(provider.requests) > 8


@pytest.mark.parametrize(
    ("status", "text"), [(400, "bad temperature"), (429, "Input tokens exceed your rate limit")]
)
async def test_another_refusal_is_not_taken_for_an_overflow(status, text):
    model = ScriptedModel(ModelHTTPError(status, "scripted", {"message": text}), "fine")
    async with Orchestrator() as orc:
        outcome = await orc.execute(Helper, "go", model=model)
    assert outcome.reason.limit is None and len(model.requests) == 1


async def test_a_fallback_model_is_compacted_for_once_all_its_models_refuse():
    model = FallbackModel(small_model(1500), larger := small_model(2500))
    async with Orchestrator() as orc:
        chat = await orc.start(Helper, model=model)
        assert all([await chat.call(message(number)) for number in range(60)])
    assert len(larger.refused) == 1
