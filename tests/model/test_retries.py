"""A failed request gets the same retries on every provider."""

import time

import anyio
import pytest
from pydantic_ai.models.fallback import FallbackModel

import orchestrator
from orchestrator import Agent, Budget, Orchestrator
from orchestrator.testing import ScriptedModel
from tests.processes import until
from tests.provider import CHAT, HANG_UP, INPUT, MESSAGES, Failure, Reply, in_order, on


class Clerk(Agent):
    """You answer."""


@pytest.mark.parametrize("status", [408, 409, 429, 500, 503, 529])
def test_a_passing_failure_is_retried_and_each_attempt_is_traced(provider, status):
    provider.reply = in_order(status, status, "done")
    outcome = orchestrator.run(Clerk, "go")
    assert outcome.unwrap() == "done"
    assert [node.error for node in outcome.trace.children] == ["model_error", "model_error", None]


@pytest.mark.parametrize("status", [429, 500])
def test_a_lasting_failure_is_a_model_error_after_three_attempts(provider, status):
    provider.reply = lambda request: status
    outcome = orchestrator.run(Clerk, "go")
    assert (outcome.reason.error, outcome.reason.cause.status_code) == ("model_error", status)
    assert "try later" in outcome.reason.message
    assert (len(provider.requests), outcome.usage.requests) == (3, 0)


@pytest.mark.parametrize("failure", [400, 401, 402, Failure(500, {"x-should-retry": "false"})])
def test_a_failure_that_would_only_recur_is_not_retried(provider, failure):
    provider.reply = lambda request: failure
    assert orchestrator.run(Clerk, "go").reason.error == "model_error"
    assert len(provider.requests) == 1


@pytest.mark.parametrize("retries", [0, 4])
def test_the_model_setting_max_retries_is_the_whole_number_of_retries(provider, retries):
    provider.reply = lambda request: 503
    orchestrator.run(Clerk, "go", model_settings={"max_retries": retries})
    assert len(provider.requests) == 1 + retries


@on(CHAT)
def test_the_retries_set_on_a_model_or_on_its_client_are_kept(provider):
    # The SDK is slow to import, and most processes that collect this file do not need it.
    from openai import AsyncOpenAI
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider.reply = lambda request: 503
    on_client = OpenAIChatModel(
        "m", provider=OpenAIProvider(openai_client=AsyncOpenAI(max_retries=4))
    )
    on_model = OpenAIChatModel("m", settings={"max_retries": 1})
    outcomes = [orchestrator.run(Clerk, "go", model=model) for model in (on_client, on_model)]
    assert [len(outcome.trace.children) for outcome in outcomes] == [5, 2]
    assert len(provider.requests) == 7


def test_a_retry_waits_for_as_long_as_the_provider_asks(provider):
    times = []
    replies = in_order(Failure(429, {"Retry-After": "1"}), "done")
    provider.reply = lambda request: times.append(time.monotonic()) or replies(request)
    assert orchestrator.run(Clerk, "go").unwrap() == "done"
    assert times[1] - times[0] >= 1


@pytest.mark.parametrize(("wait", "timeout"), [(50, 30), (3600, None)])
def test_a_wait_past_the_deadline_or_over_a_minute_is_not_begun(provider, wait, timeout):
    provider.reply = lambda request: Failure(429, {"Retry-After": str(wait)})
    reason = orchestrator.run(Clerk, "go", budget=Budget(timeout=timeout)).reason
    assert (reason.error, len(provider.requests)) == ("model_error", 1)
    assert f"a wait of {wait} s" in reason.message


@on(CHAT)
async def test_a_turn_that_is_cancelled_between_attempts_is_charged_nothing(provider):
    provider.reply = lambda request: Failure(429, {"Retry-After": "50"})
    events = []
    async with Orchestrator(on_event=events.append) as orc:
        chat = await orc.start(Clerk)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(chat.call, "go")
            await until(lambda: any(event.node.error for event in events))
            tasks.cancel_scope.cancel()
    assert (len(provider.requests), chat.usage.requests) == (1, 0)


def test_a_dropped_connection_is_retried_and_charged(provider):
    provider.reply = in_order(HANG_UP, "done")
    outcome = orchestrator.run(Clerk, "go")
    assert (outcome.unwrap(), outcome.usage.requests, outcome.usage.estimated) == ("done", 2, True)


@on(MESSAGES)
@pytest.mark.parametrize("events_before", [0, 3])
def test_an_overload_inside_a_stream_is_retried_and_charged(provider, events_before):
    error = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    half = Reply("Half", events=lambda events: [*events[:events_before], error])
    provider.reply = in_order(half, "whole")
    outcome = orchestrator.run(Clerk, "go")
    assert (outcome.unwrap(), outcome.usage.requests) == ("whole", 2)
    assert outcome.usage.input_tokens > INPUT


@on(CHAT)
def test_a_retry_must_pass_the_budget(provider):
    provider.reply = lambda request: HANG_UP
    reason = orchestrator.run(Clerk, "go", budget=Budget(max_tokens=1)).reason
    assert (reason.limit, len(provider.requests)) == ("max_tokens", 1)


def test_a_fallback_is_asked_once_the_first_model_has_had_its_retries(provider):
    provider.reply = lambda request: 503
    model = FallbackModel(provider.api.model, ScriptedModel("from the second"))
    assert orchestrator.run(Clerk, "go", model=model).unwrap() == "from the second"
    assert len(provider.requests) == 3


@on(CHAT)
def test_when_every_fallback_fails_the_reason_names_each_error(provider):
    provider.reply = in_order(401, 404)
    model = FallbackModel("openai-chat:first", "openai-chat:second")
    reason = orchestrator.run(Clerk, "go", model=model).reason
    assert (
        "401, model_name: first" in reason.message and "404, model_name: second" in reason.message
    )
    assert len(reason.cause.exceptions) == 2


def test_request_timeout_covers_all_the_attempts_and_the_one_in_flight_is_charged(provider):
    provider.reply = in_order("warm", 503, None)
    orchestrator.run(Clerk, "go")  # so that the SDK's first-use imports are not timed
    outcome = orchestrator.run(Clerk, "go", model_settings={"request_timeout": 1})
    assert (outcome.reason.error, len(provider.requests)) == ("model_error", 3)
    assert (outcome.usage.requests, outcome.usage.estimated) == (1, True)
