"""`history_processor` is the user's own function over what is sent."""

import anyio
import pytest
from pydantic_ai.messages import ModelRequest, UserPromptPart

from orchestrator import Budget, Config, ConfigError, Orchestrator
from orchestrator.testing import code
from tests.agents import agent
from tests.provider import in_order, run_code
from tests.windows import Helper, message, small_model, text_in


def redact(messages):
    for part in (part for each in messages for part in each.parts):
        if isinstance(part, UserPromptPart):
            part.content = part.content.replace("secret", "***")
    return messages


async def redact_later(messages):
    return redact(messages)


@pytest.mark.parametrize("processor", [redact, redact_later])
async def test_it_changes_what_is_sent_and_not_what_is_kept(orc, processor):
    lead = agent("Lead", code("n = 1"), "fine", history_processor=processor)
    chat = await orc.start(lead)
    assert (await chat.call("my secret")).ok
    assert [request.task for request in lead.model.requests] == ["my ***"] * 2
    assert chat.messages[0].parts[0].content == "my secret"


async def test_what_it_hides_is_not_in_a_request_for_a_summary():
    model = small_model(2000)
    async with Orchestrator() as orc:
        chat = await orc.start(Helper, model=model, history_processor=redact)
        assert all([await chat.call(f"secret {message(number)}") for number in range(40)])
    assert "***" in model.summary_requests[0].last
    assert not any("secret" in text_in(r.messages) for r in model.requests + model.summary_requests)


@pytest.mark.parametrize("kept", [1, 2, 3])
async def test_a_provider_accepts_a_history_that_it_has_cut_anywhere(provider, kept):
    provider.reply = in_order(*[[run_code("return 41 + 1")]] * 3, "fine")
    async with Orchestrator() as orc:
        outcome = await orc.execute(Helper, "go", history_processor=lambda all: all[-kept:])
    last = provider.requests[-1]
    assert outcome.unwrap() == "fine" and last.instructions.startswith("You help.")
    assert "go" not in last.texts and "42" in str(last.texts + last.results)


async def test_new_messages_keep_the_instructions_and_a_scripts_place(orc):
    lead = agent("Lead", code("n = 1"), "fine")
    fresh = lambda messages: [ModelRequest([UserPromptPart("other")])]  # noqa: E731
    assert [(await orc.execute(lead, "go", history_processor=fresh)).value for _ in "ab"] == [
        "fine"
    ] * 2
    assert lead.model.requests[-1].instructions.startswith("You are Lead.")


@pytest.mark.parametrize(
    ("processor", "problem"),
    [
        (lambda messages: 1 / 0, "history_processor failed: ZeroDivisionError"),
        (lambda messages: None, "must be a list of pydantic-ai messages, not NoneType"),
        (lambda messages: ["hello"], "item 0 is str"),
        (lambda messages: [], "must end with a ModelRequest"),
    ],
)
async def test_a_mistake_in_it_fails_the_turn_before_any_request(processor, problem):
    async with Orchestrator() as orc:
        reason = (await orc.execute(lead := agent(history_processor=processor), "go")).reason
    assert reason.error == "failed" and problem in reason.message and not lead.model.requests


async def test_a_deadline_cancels_it():
    async def never(messages):
        await anyio.sleep_forever()

    async with Orchestrator() as orc:
        budget = Budget(max_duration=0.05)
        outcome = await orc.execute(agent(history_processor=never), "go", budget=budget)
    assert outcome.reason.limit == "max_duration"


@pytest.mark.parametrize("processor", ["redact", lambda: None, lambda context, messages: None])
def test_it_must_be_a_function_of_the_messages(processor):
    with pytest.raises(ConfigError, match="a function that takes a list of messages"):
        Config(history_processor=processor)


async def test_resume_asks_for_one_that_was_a_keyword(store):
    lead = agent("Lead", "fine", repeat=True)
    async with Orchestrator(store=store) as orc:
        chat = await orc.start(lead, history_processor=redact)
    for processor, sent in [(redact, "***"), (None, "secret")]:
        async with Orchestrator(store=store) as orc:
            with pytest.raises(ConfigError, match="Pass it to resume again"):
                await orc.resume(lead, chat.id)
            await (await orc.resume(lead, chat.id, history_processor=processor)).call("secret")
        assert lead.model.requests[-1].task == sent
