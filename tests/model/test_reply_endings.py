"""Each way in which a reply can end, through each provider's real SDK."""

import json

import anyio
import pytest
from pydantic_ai.models.wrapper import WrapperModel

import orchestrator
from orchestrator import Agent, Budget, Orchestrator
from tests.processes import until
from tests.provider import (
    APIS,
    CHAT,
    GEMINI,
    INPUT,
    MESSAGES,
    OUTPUT,
    RESPONSES,
    Call,
    Reply,
    in_order,
    name_of,
    on,
    run_code,
)


class Clerk(Agent):
    """You answer."""


class Counter(Agent[int]):
    """You count."""


def for_each(*kinds):
    """Run a test on each API, once for each of that API's finish reasons of these kinds."""
    cases = [
        pytest.param(api, finish, id=f"{name_of(api)}-{finish}")
        for api in APIS
        for kind in kinds
        for finish in getattr(api, kind)
    ]
    return pytest.mark.parametrize(("provider", "finish"), cases, indirect=["provider"])


def kinds_in(outcome):
    return [node.kind for node in outcome.trace.children]


@for_each("token_limit", "other_ends")
@pytest.mark.parametrize("text", ["The amount to pay is 12", None])
def test_an_unfinished_reply_is_no_answer_and_the_model_is_told_why(provider, finish, text):
    provider.reply = in_order(Reply(text, finish=finish), "It is 120.")
    assert orchestrator.run(Clerk, "go").unwrap() == "It is 120."
    assert f"({finish})" in provider.requests[1].texts[-1]


@for_each("token_limit", "other_ends")
def test_the_calls_of_an_unfinished_reply_do_not_run(provider, finish):
    calls = [run_code("finish(1)"), Call("final_result", '{"value": 12}'), Call("run_code", '{"co')]
    provider.reply = in_order(Reply(calls=calls, finish=finish), "120")
    outcome = orchestrator.run(Counter, "go")
    assert (outcome.unwrap(), kinds_in(outcome)) == (120, ["model", "model"])
    assert ["none of it ran" in result for result in provider.requests[1].results] == [True] * 3


@for_each("token_limit")
def test_when_tries_run_out_the_reason_names_the_token_limit(provider, finish):
    provider.reply = lambda request: Reply("```lua\nfinish(1)\n```\nAnd th", finish=finish)
    outcome = orchestrator.run(Clerk, "go", protocol="text", max_retries=1, compaction=False)
    assert (outcome.reason.error, kinds_in(outcome)) == ("reached_max_retries", ["model", "model"])
    assert "cut off at the token limit" in outcome.reason.message
    assert outcome.usage.output_tokens == 2 * OUTPUT


@for_each("filters")
@pytest.mark.parametrize("start", [(), ("Sure, first you", [run_code("finish(1)")])], ids=len)
async def test_a_filtered_reply_ends_the_turn_at_once_but_not_the_chat(provider, finish, start):
    provider.reply = in_order(Reply(*start, finish=finish), "fine")
    async with Orchestrator() as orc:
        chat = await orc.start(Clerk)
        outcome = await chat.call("go")
        assert (outcome.reason.error, kinds_in(outcome)) == ("model_refused", ["model"])
        assert finish in outcome.reason.message and outcome.usage.input_tokens == INPUT
        assert (await chat.call("something else")).unwrap() == "fine"
    assert "Sure" not in json.dumps(provider.requests[1].body)


@on(CHAT, RESPONSES)
def test_a_refusal_gives_the_models_words(provider):
    provider.reply = in_order(Reply("I cannot help with that.", finish="refusal"))
    reason = orchestrator.run(Clerk, "go").reason
    assert reason.error == "model_refused" and "I cannot help with that." in reason.message


@on(GEMINI)
def test_a_blocked_prompt_gives_the_providers_reason(provider):
    blocked = {"candidates": None, "promptFeedback": {"blockReason": "BLOCKLIST"}}
    provider.reply = in_order(Reply(fields=blocked))
    reason = orchestrator.run(Clerk, "go").reason
    assert reason.error == "model_refused" and "BLOCKLIST" in reason.message


@on(MESSAGES)
@pytest.mark.parametrize(
    "reply", [{"text": "The answer is not"}, {"calls": [run_code("finish(1)")]}]
)
def test_a_stream_that_ends_early_is_no_answer_and_its_output_is_estimated(provider, reply):
    provider.reply = in_order(Reply(**reply, events=lambda events: events[:3]), "whole")
    outcome = orchestrator.run(Clerk, "go")
    assert outcome.unwrap() == "whole"
    assert "stream ended early" in json.dumps(provider.requests[1].body)
    first = outcome.trace.children[0].usage
    assert (first.input_tokens, first.output_tokens > 0, first.estimated) == (INPUT, True, True)


@on(MESSAGES)
def test_a_paused_reply_is_continued_and_each_part_is_charged(provider):
    provider.reply = in_order(Reply("It is ", finish="pause_turn"), 529, "42.")
    outcome = orchestrator.run(Clerk, "go")
    assert (outcome.unwrap(), outcome.usage.input_tokens) == ("It is 42.", 2 * INPUT)
    assert provider.requests[2].body["messages"][-1]["role"] == "assistant"


@on(MESSAGES)
def test_a_reply_that_keeps_pausing_is_ended_by_the_budget_or_by_a_bound(provider):
    provider.reply = lambda request: Reply("Still looking.", finish="pause_turn")
    outcome = orchestrator.run(Clerk, "go", budget=Budget(max_tokens=2 * INPUT))
    assert (outcome.reason.limit, len(provider.requests)) == ("max_tokens", 2)
    outcome = orchestrator.run(Clerk, "go")
    assert "paused" in outcome.reason.message and outcome.usage.requests == 11


class Impatient(WrapperModel):
    """Polls a background response with no wait."""

    def continuation_delay(self, response):
        return super().continuation_delay(response) and 0.001


def in_background(text=None, status=None):
    usage = {"usage": None} if status else {}
    return Reply(text, finish=status, fields={"background": True} | usage)


BACKGROUND = {"model_settings": {"openai_background": True}}


@on(RESPONSES)
def test_a_background_response_is_started_once_polled_and_charged_once(provider):
    waiting = [in_background(status="in_progress"), 503] * 3
    provider.reply = in_order(in_background(status="queued"), *waiting, in_background("42"))
    outcome = orchestrator.run(Clerk, "go", model=Impatient(RESPONSES.model), **BACKGROUND)
    assert (outcome.unwrap(), len(provider.requests), len(provider.polls)) == ("42", 1, 7)
    usage = outcome.usage
    assert (usage.requests, usage.input_tokens, usage.estimated) == (1, INPUT, False)


@on(RESPONSES)
def test_a_background_response_that_cannot_be_polled_is_cancelled_and_not_started_again(provider):
    provider.reply = lambda request: in_background(status="queued") if request else 503
    outcome = orchestrator.run(Clerk, "go", model=Impatient(RESPONSES.model), **BACKGROUND)
    assert (outcome.reason.error, outcome.usage.estimated) == ("model_error", True)
    assert (len(provider.requests), len(provider.polls), len(provider.cancels)) == (1, 3, 1)


@on(RESPONSES)
async def test_cancelling_a_turn_cancels_its_background_response(provider):
    provider.reply = lambda request: in_background(status="queued")
    async with Orchestrator() as orc:
        chat = await orc.start(Clerk, model=Impatient(RESPONSES.model), **BACKGROUND)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(chat.call, "go")
            await until(lambda: provider.polls)
            tasks.cancel_scope.cancel()
    assert provider.cancels == ["/v1/responses/r/cancel"]
    assert (chat.usage.requests, chat.usage.estimated) == (1, True)
