"""What is sent stays within the model's window, while the history keeps everything."""

import itertools
import random

import anyio
import pytest
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.messages import ModelRequest, ModelResponse, ToolReturnPart

from orchestrator import Budget, Config, ConfigError, Orchestrator
from orchestrator.testing import ScriptedModel, code
from tests.windows import Helper, facts_in, message, small_model, summarise, text_in, tokens_in

ALL = {"max_iterations": None, "binding_scope": "conversation"}


async def talk(chat, numbers, words=60):
    return [(await chat.call(message(n, words))).unwrap() for n in numbers]


def facts(numbers):
    return {f"#{n}" for n in numbers}


def facts_sent(request):
    return set(facts_in(text_in(request.messages)).split())


def changes_of_beginning(requests):
    texts = [text_in(request.messages) for request in requests]
    return sum(not later.startswith(earlier) for earlier, later in itertools.pairwise(texts))


def assert_well_formed(messages):
    assert all(isinstance(each, ModelRequest) and each.parts for each in messages[::2])
    assert all(isinstance(each, ModelResponse) for each in messages[1::2]) and len(messages) % 2
    calls = [[], *([call.tool_call_id for call in each.tool_calls] for each in messages[1::2])]
    results = [[p for p in each.parts if isinstance(p, ToolReturnPart)] for each in messages[::2]]
    assert calls == [[part.tool_call_id for part in parts] for parts in results]


@pytest.mark.parametrize("known", [True, False], ids=["set", "learnt"])
async def test_300_turns_against_a_small_window_lose_none(known):
    model = small_model(4000)
    async with Orchestrator() as orc:
        chat = await orc.start(Helper, model=model, context_window=4000 if known else None)
        assert await talk(chat, range(300)) == ["fine"] * 300
    assert len(model.refused) == (0 if known else 1)
    assert facts_sent(model.requests[-1]) == facts(range(300))
    assert [each.parts[0].content for each in chat.messages[::2]] == [*map(message, range(300))]
    assert changes_of_beginning(model.requests) <= len(model.summary_requests) < 15


async def test_the_window_comes_from_the_models_profile_and_leaves_room_for_max_tokens():
    model = small_model(2000)
    model.profile["context_window"] = 4000
    async with Orchestrator() as orc:
        chat = await orc.start(Helper, model=model, model_settings={"max_tokens": 2000})
        await talk(chat, range(40))
    assert model.summary_requests and not model.refused


@pytest.mark.parametrize("protocol", ["tools", "text"])
async def test_old_outputs_are_shortened_before_anything_is_summarised(orc, pick, protocol):
    step = code(pick("kept = 7; print(string.rep('x', 4000))", "kept = 7; print('x' * 4000)"))
    model = ScriptedModel(*[step] * 8, code("finish(kept)"))
    chat = await orc.start(Helper, model=model, protocol=protocol, context_window=6000, **ALL)
    assert (await chat.call(message(1, 200))).value == 7
    sent = text_in(model.requests[-1].messages)
    assert not model.summary_requests and max(map(tokens_in, model.requests)) < 6000
    assert "Your variables and files are untouched" in sent and message(1, 200) in sent
    assert all("x" * 4000 in request.last for request in model.requests[1:])
    assert text_in(chat.messages).count("x" * 4000) == 8


@pytest.mark.parametrize("protocol", ["tools", "text"])
async def test_one_long_turn_is_summarised_and_keeps_its_task_and_variables(orc, protocol):
    steps = [code(f"n = n + 1; note = '{message(n)}'") for n in range(60)]
    model = ScriptedModel(code("n = 0"), *steps, code("finish(n)"), summary=summarise)
    options = {"protocol": protocol, "context_window": 2500, "max_iterations": None}
    outcome = await orc.execute(Helper, "Count them.", model=model, inputs={"rows": 1}, **options)
    assert outcome.value == 60 and len(model.summary_requests) > 1
    summary, inputs, task = model.requests[-1].messages[0].parts
    assert "Your variables and files are untouched" in summary.content
    assert "rows" in inputs.content and task.content == "Count them."
    assert facts_sent(model.requests[-1]) == facts(range(60))
    for request in model.requests:
        assert_well_formed(request.messages)
        assert tokens_in(request) < 2500


async def test_the_model_always_knows_the_inputs_that_its_chat_began_with():
    model = small_model(2000)
    async with Orchestrator() as orc:
        await talk(await orc.start(Helper, model=model, inputs={"price_list": [1]}), range(60))
    assert len(model.summary_requests) > 1
    assert text_in(model.requests[-1].messages).count("price_list") == 1


async def test_a_result_larger_than_the_window_is_cut_and_a_short_one_beside_it_is_not(orc, pick):
    large = code(pick("print('A' .. string.rep('x', 30000) .. 'Z')", "print(f'A{\"x\" * 30000}Z')"))
    model = ScriptedModel([large, code(f"print('{'y' * 900}')")], "done")
    assert (await orc.execute(Helper, "go", model=model, context_window=3000)).value == "done"
    sent = text_in(model.requests[1].messages)
    assert "Ax" in sent and "xZ" in sent and model.requests[1].last.count("y") == 900
    assert 2000 < tokens_in(model.requests[1]) < 3000 and not model.summary_requests


async def test_a_result_that_was_cut_is_not_sent_whole_once_a_later_one_is_cut():
    large = code("print(string.rep('x', 30000))")
    model = ScriptedModel(large, "one", large, "two", summary=summarise)
    async with Orchestrator() as orc:
        chat = await orc.start(Helper, model=model, context_window=8000)
        assert [(await chat.call(message(1, size))).value for size in (5600, 1)] == ["one", "two"]
    assert max(map(tokens_in, model.requests)) < 8000 and "xxx" in model.requests[-1].last


async def test_a_reply_larger_than_the_window_is_summarised_with_its_result():
    model = ScriptedModel(code(f"text = '#1 {'x' * 12000} #2'"), "done", summary=summarise)
    async with Orchestrator() as orc:
        assert (await orc.execute(Helper, "go", model=model, context_window=3000)).value == "done"
    assert model.requests[1].task == "go" and facts_sent(model.requests[1]) == facts([1, 2])
    assert max(map(tokens_in, model.requests + model.summary_requests)) < 3000


@pytest.mark.parametrize("window", [3000, None], ids=["set", "unknown"])
@pytest.mark.parametrize("words", [2500, 100_000])
async def test_a_message_that_can_never_fit_fails_only_its_own_turn(window, words):
    model = small_model(3000)
    async with Orchestrator() as orc:
        chat = await orc.start(Helper, model=model, context_window=window)
        await talk(chat, range(10))
        reason = (await chat.call(message(99, words))).reason
        assert await talk(chat, [10]) == ["fine"]
    assert (reason.error, reason.limit) == ("model_error", "context_window")
    assert "too long for the model's context window" in reason.message
    assert "left out of later requests" in reason.message
    sent = text_in(model.requests[-1].messages)
    assert all(message(n) in sent for n in range(11)) and "#99" not in sent
    assert "A message was left out" in sent and message(99, words) in text_in(chat.messages)
    assert len(model.summary_requests) <= (0 if window or words > 2500 else 2)


async def test_a_message_that_fills_most_of_the_window_is_answered():
    model = small_model(3000)
    async with Orchestrator() as orc:
        chat = await orc.start(Helper, model=model)
        await talk(chat, range(20))
        await talk(chat, [20], words=1700)
        assert message(20, 1700) == model.requests[-1].task
        await talk(chat, range(21, 40))
    assert facts_sent(model.requests[-1]) == facts(range(40))


async def test_instructions_that_can_never_fit_are_named_as_the_cause():
    async with Orchestrator() as orc:
        outcome = await orc.execute(Helper, "go", model=small_model(50))
    assert "the agent's instructions and tools have" in outcome.reason.message
    assert outcome.usage.requests == 0


async def test_without_compaction_all_is_sent_and_a_refused_message_still_fails_alone():
    model = small_model(3000)
    async with Orchestrator() as orc:
        chat = await orc.start(Helper, model=model, compaction=False, context_window=1000)
        await talk(chat, range(20))
        assert (await chat.call(message(99, 5000))).reason.limit == "context_window"
        await talk(chat, [20])
    assert not model.summary_requests and len(model.requests[-1].messages) == 41


async def test_a_summary_is_charged_and_traced_and_takes_none_of_the_scripted_replies():
    model = ScriptedModel("one", "two", "three", tokens=(0, 10))
    async with Orchestrator() as orc:
        chat = await orc.start(Helper, model=model, context_window=2000)
        outcomes = [await chat.call(message(n, 480)) for n in range(3)]
    assert [outcome.value for outcome in outcomes] == ["one", "two", "three"]
    summary, step = outcomes[2].trace.children
    assert (summary.kind, summary.result) == ("model", "(A scripted summary.)")
    assert summary.input.startswith("Summarise this conversation") and step.result == "three"
    assert (outcomes[2].usage.requests, outcomes[2].usage.output_tokens) == (2, 20)
    assert len(model.requests) == 3 and [each.tools for each in model.summary_requests] == [[]]


async def test_a_summary_can_spend_the_last_of_a_budget():
    model = ScriptedModel("fine", repeat=True, tokens=(0, 10))
    async with Orchestrator() as orc:
        budget = Budget(max_tokens=30)
        chat = await orc.start(Helper, model=model, context_window=2000, budget=budget)
        outcomes = [await chat.call(message(n, 480)) for n in range(4)]
    assert [outcome.reason.error for outcome in outcomes[2:]] == ["budget_exceeded"] * 2
    assert (len(model.requests), len(model.summary_requests)) == (2, 1)


@pytest.mark.parametrize("trouble", ["error", "cancellation"])
async def test_a_summary_that_does_not_finish_loses_nothing(trouble):
    async def fail_once(request):
        if len(model.summary_requests) > 1:
            return summarise(request)
        if trouble == "error":
            return ModelHTTPError(503, "scripted")
        scope.cancel()
        return await anyio.sleep_forever()

    model = ScriptedModel("fine", repeat=True, summary=fail_once)
    async with Orchestrator() as orc:
        chat = await orc.start(Helper, model=model, context_window=2000)
        await talk(chat, range(2), words=480)
        with anyio.CancelScope() as scope:
            assert (await chat.call(message(2, 480))).reason.error == "model_error"
        assert scope.cancelled_caught == (trouble == "cancellation")
        await talk(chat, [3])
    assert facts_sent(model.requests[-1]) == facts(range(4))


@pytest.mark.parametrize("summary", ["", "long " * 9000], ids=["empty", "too long"])
async def test_a_useless_summary_does_not_stop_the_chat(summary):
    model = small_model(2000, summary=summary)
    async with Orchestrator() as orc:
        await talk(await orc.start(Helper, model=model, context_window=2000), range(80))
    assert not model.refused and 1 < len(model.summary_requests) < 15


async def test_a_history_many_times_an_unknown_window_is_summarised_in_parts():
    async with Orchestrator() as orc:
        long = await orc.start(Helper, model=ScriptedModel("fine", repeat=True))
        await talk(long, range(100), words=300)
        chat = await orc.start(Helper, model=(model := small_model(3000)), messages=long.messages)
        await talk(chat, range(100, 130))
    assert facts_sent(model.requests[-1]) == facts(range(130)) and len(model.refused) < 10


@pytest.mark.parametrize("seed", range(8))
async def test_any_mix_of_sizes_is_answered_with_well_formed_requests(seed):
    choose = random.Random(seed).choice

    def reply(request):
        assert_well_formed(request.messages)
        size = choose([10, 500, 5000, 30000])
        step = code(f"print(string.rep('x', {size})) --{'c' * choose([0, 0, 300, 15000])}")
        return choose(["fine", "long " * 300, step, step, step])

    options = {"protocol": choose(["tools", "text"]), "context_window": [None, 3000][seed % 2]}
    async with Orchestrator() as orc:
        chat = await orc.start(Helper, model=small_model(3000, reply), **options, **ALL)
        for number in range(40):
            words = choose([1, 50, 50, 400, 1200, 9000])
            outcome = await chat.call(message(number, words))
            assert outcome.ok if words < 9000 else outcome.reason.limit == "context_window", outcome


@pytest.mark.parametrize("window", [10, "8k", 4000.5])
def test_a_window_must_be_a_number_of_tokens(window):
    with pytest.raises(ConfigError, match="context_window"):
        Config(context_window=window)
