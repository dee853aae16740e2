"""Requests keep to each provider's own rules, also after the history has been edited."""

import hashlib
import itertools
import json
import threading

import pytest
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.messages import ModelResponse, TextPart, ThinkingPart
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.usage import RequestUsage

from orchestrator import Agent, Orchestrator
from orchestrator.testing import ScriptedModel, code, tool_call
from tests.provider import CHAT, MESSAGES, Call, Reply, in_order, on, run_code
from tests.streams import events_of
from tests.windows import Helper, facts_in, message, text_in, tokens_in

BINDING = "anthropic:claude-sonnet-5-5"


def without_cache_marks(data):
    if isinstance(data, dict):
        return {k: without_cache_marks(v) for k, v in data.items() if k != "cache_control"}
    return [*map(without_cache_marks, data)] if isinstance(data, list) else data


def sign(body, count):
    prefix = without_cache_marks([body["system"], body.get("tools"), body["messages"][:count]])
    return hashlib.sha256(json.dumps(prefix).encode()).hexdigest()


def thoughts_in(body):
    """Say of each thinking block in a request whether it is still after what it was signed over."""
    return [
        block["signature"] == sign(body, index)
        for index, each in enumerate(body["messages"])
        for block in each["content"]
        if block["type"] == "thinking"
    ]


def think(request):
    body = request.body
    thought = {"type": "thinking", "thinking": "", "signature": sign(body, len(body["messages"]))}
    usage = {"input_tokens": len(json.dumps(body)) // 4, "output_tokens": 5}
    content = [thought, {"type": "text", "text": "Fine."}]
    return Reply(fields={"content": content, "usage": usage})


class Counted(Helper):
    turns = itertools.count()

    def instructions(self):
        return f"This is part {next(self.turns) // 3}."


@on(MESSAGES)
@pytest.mark.parametrize(
    ("agent", "edit"),
    [
        (Helper, {"context_window": 3000}),
        (Helper, {"history_processor": lambda messages: messages[-5:]}),
        (Counted, {}),
    ],
    ids=["compaction", "history_processor", "instructions"],
)
async def test_reasoning_goes_back_only_after_what_it_was_signed_over(provider, agent, edit):
    provider.reply = think
    async with Orchestrator() as orc:
        chat = await orc.start(agent, model=BINDING, model_settings={"max_tokens": 99}, **edit)
        assert all([await chat.call(message(number, 200)) for number in range(12)])
    sent = [thoughts_in(request.body) for request in provider.requests]
    assert all(map(all, sent)) and any(sent) and len(sent[-1]) < 11


@on(MESSAGES)
async def test_reasoning_is_kept_while_nothing_changes_also_through_a_store(provider, tmp_path):
    provider.reply, options = think, {"model": BINDING, "model_settings": {"max_tokens": 99}}
    async with Orchestrator(store=f"sqlite:///{tmp_path}/agents.db") as orc:
        chat = await orc.start(Helper, **options)
        assert await chat.call("one") and await chat.call("two")
        await chat.stop()
        assert await (await orc.resume(Helper, chat.id, **options)).call("three")
    assert thoughts_in(provider.requests[-1].body) == [True, True]


class Adder(Helper):
    returns = int


LAST = {"max_iterations": 1, "answer_at_max_iterations": True}


@pytest.mark.parametrize("thinking", [False, True])
async def test_the_last_request_has_the_same_tools(provider, thinking):
    models = [provider.api.model, *([BINDING] if provider.api is MESSAGES else [])]
    async with Orchestrator() as orc:
        for model in models:
            provider.reply = in_order([run_code("n = 1")], [Call("final_result", '{"value": 3}')])
            settings = {"thinking": thinking, "max_tokens": 20_000}
            outcome = await orc.execute(Adder, "go", model=model, model_settings=settings, **LAST)
            first, last = (request.body["tools"] for request in provider.requests[-2:])
            assert outcome.unwrap() == 3 and first == last


async def test_a_server_that_takes_no_choice_of_tool_is_asked_without_one():
    refusal = ModelHTTPError(400, "local", {"error": "Invalid tool_choice type: 'object'"})
    model = ScriptedModel(code("n = 1"), refusal, tool_call("final_result", value=3))
    async with Orchestrator() as orc:
        assert (await orc.execute(Adder, "go", model=model, **LAST)).unwrap() == 3
    assert "tool_choice" not in model.requests[-1].settings


@pytest.mark.parametrize("is_counted", [True, False])
async def test_hidden_reasoning_takes_up_the_window_if_the_provider_counts_it(is_counted):
    prompts, summaries = [], []

    def reply(messages, info):
        earlier = sum(isinstance(each, ModelResponse) for each in messages)
        tokens = len(info.instructions + text_in(messages)) // 4 + is_counted * 2000 * earlier
        (prompts if info.function_tools else summaries).append(tokens)
        usage = RequestUsage(input_tokens=tokens, output_tokens=2005, output_reasoning_tokens=2000)
        return ModelResponse([ThinkingPart("", signature="s"), TextPart("Fine.")], usage=usage)

    async with Orchestrator() as orc:
        chat = await orc.start(Helper, model=FunctionModel(reply), context_window=20_000)
        assert all([await chat.call(message(number, 5)) for number in range(30)])
        assert await chat.call(message(30, 8000))
    assert max(prompts) <= 20_000 and bool(summaries) == is_counted


@on(CHAT)
async def test_a_request_is_prepared_for_the_models_profile(provider):
    provider.reply = in_order(Reply(calls=[run_code("n = 1")], call_id="a-long_id-1234"), "Done.")
    model = OpenAIChatModel("small", profile={"tool_call_id_length": 9})
    async with Orchestrator() as orc:
        assert await orc.execute(Helper, "go", model=model)
    assert len(provider.requests[1].body["messages"][-1]["tool_call_id"]) == 9


@on(CHAT)
async def test_a_stream_that_stays_silent_ends_at_first_event_timeout(streaming):
    never = threading.Event()
    streaming.reply, streaming.edit = in_order("Too late."), lambda events: [never, *events]
    model = FallbackModel(CHAT.model, ScriptedModel("In time."))
    async with Orchestrator() as orc:
        stream = orc.stream(Helper, "go", model=model, model_settings={"first_event_timeout": 0.2})
        _, outcome = await events_of(stream)
    never.set()
    assert outcome.unwrap() == "In time."


def piece(arguments, id=None, name=None):
    return {0: DeltaToolCall(name, arguments, tool_call_id=id)}


ONE, TWO = '{"code": "print(1)"}', '{"code": "print(2)"}'
STREAMS = {
    "whole": [piece(ONE, "a", "run_code"), piece(TWO, "b", "run_code")],
    "in pieces": [
        *(piece("", "a", "run_code"), piece(ONE[:7]), piece(ONE[7:])),
        *(piece("", "b", "run_code"), piece(TWO[:7]), piece(TWO[7:])),
    ],
    "with one id": [piece(ONE, "a", "run_code"), piece(TWO, "a", "run_code")],
    "with the name in each piece": [
        *(piece(ONE[:7], "a", "run_code"), piece(ONE[7:], "a", "run_code")),
        *(piece(TWO[:7], "b", "run_code"), piece(TWO[7:], "b", "run_code")),
    ],
}


@pytest.mark.parametrize("pieces", STREAMS.values(), ids=STREAMS)
async def test_streamed_calls_that_share_an_index_each_run(pieces):
    async def write(messages, info):
        for each in pieces if len(messages) == 1 else ["Done."]:
            yield each

    async with Orchestrator() as orc:
        model = FunctionModel(stream_function=write)
        _, outcome = await events_of(orc.stream(Helper, "go", model=model))
    assert outcome.output == "1\n2\n" and not outcome.trace.failures()


@pytest.mark.parametrize(
    "words",
    [
        "Trying to keep the first {used} tokens when context the overflows. However, the model is "
        "loaded with context length of only 2000 tokens, which is not enough.",
        "The number of tokens to keep from the initial prompt is greater than the context length.",
        "Context size has been exceeded.",
        "The decoder prompt (length {used}) is longer than the maximum model length of 2000.",
        "The input ({used} tokens) is longer than the model's context length (2000 tokens).",
        "This model's maximum prompt length is 2000 but the request contains {used} tokens.",
        "Input validation error: `inputs` must have less than 2000 tokens. Given: {used}",
    ],
)
async def test_a_local_servers_words_for_a_long_prompt_start_a_compaction(words):
    def serve(request):
        if (used := tokens_in(request)) <= 2000:
            return facts_in(request.last)
        return ModelHTTPError(400, "local", {"error": words.format(used=used)})

    async with Orchestrator() as orc:
        chat = await orc.start(Helper, model=ScriptedModel(serve, repeat=True, summary=serve))
        assert all([await chat.call(message(number, 150)) for number in range(20)])


async def test_a_reply_that_fills_the_window_is_asked_for_again_after_a_compaction():
    def reply(messages, info):
        tokens = len(info.instructions + text_in(messages)) // 4
        if tokens < 1900 or not info.function_tools:
            return ModelResponse([TextPart("Whole.")], usage=RequestUsage(input_tokens=tokens))
        usage = RequestUsage(input_tokens=tokens, output_tokens=20)
        details = {"finish_reason": "model_context_window_exceeded"}
        parts = [TextPart("Ha")]
        return ModelResponse(parts, usage=usage, finish_reason="length", provider_details=details)

    async with Orchestrator() as orc:
        chat = await orc.start(Helper, model=FunctionModel(reply), max_retries=0)
        answers = {(await chat.call(message(number, 150))).unwrap() for number in range(20)}
    assert answers == {"Whole."} and "Ha" not in text_in(chat.messages)


@pytest.mark.parametrize(("cut_off", "kept"), [(1, "The whole of it: #0"), (99, "excerpt")])
async def test_a_summary_that_was_cut_off_is_not_taken_as_whole(cut_off, kept):
    asked, sent = [], []

    def reply(messages, info):
        (sent if info.function_tools else asked).append(text_in(messages))
        if info.function_tools:
            return ModelResponse([TextPart("Fine.")])
        if len(asked) <= cut_off:
            return ModelResponse([TextPart("The half")], finish_reason="length")
        return ModelResponse([TextPart(f"The whole of it: {facts_in(asked[-1])}")])

    class Scribe(Agent):
        """You take notes."""

    async with Orchestrator() as orc:
        chat = await orc.start(Scribe, model=FunctionModel(reply), context_window=2500)
        for number in itertools.takewhile(lambda _: not asked, range(50)):
            assert await chat.call(message(number))
    assert kept in sent[-1] and "#0" in sent[-1] and "The half" not in sent[-1]
