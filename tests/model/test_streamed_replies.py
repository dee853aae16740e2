"""Replies that come as streams, through the providers' real SDKs."""

import json
import threading

import pytest
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import DeltaThinkingPart, DeltaToolCall, FunctionModel
from pydantic_ai.models.wrapper import WrapperModel

from orchestrator import Agent, Orchestrator
from orchestrator.events import CodeDelta, DeltasDiscarded, TextDelta, ThinkingDelta
from orchestrator.testing import ScriptedModel, code
from tests.provider import CHAT, Failure, Reply, in_order, on, run_code
from tests.provider_streams import BREAK_OFF
from tests.streams import events_of, shown


class Lead(Agent):
    """You answer."""


SOURCE = 'x = "caf\u00e9 \U0001f600 \\\\ \\""\n\treturn #x'


async def test_words_and_code_arrive_and_the_usage_is_as_without_a_stream(streaming):
    replies = [Reply("Let me see.", [run_code(SOURCE)]), "It is twelve."]
    async with Orchestrator() as orc:
        streaming.reply = in_order(*replies)
        events, outcome = await events_of(orc.stream(Lead, "go"))
        assert streaming.streamed == [True, True]
        streaming.reply = in_order(*replies)
        plain = await orc.execute(Lead, "go")
    assert shown(events, TextDelta) == ["Let me see.", "It is twelve."]
    assert shown(events, CodeDelta) == [SOURCE]
    assert not any(isinstance(event, DeltasDiscarded) for event in events)
    assert (outcome.value, outcome.usage) == (plain.value, plain.usage)
    assert outcome.usage.cost and not outcome.usage.estimated


async def test_words_arrive_while_the_provider_is_still_writing(streaming):
    go_on = threading.Event()
    streaming.reply = in_order("One two three four five six.")
    streaming.edit = lambda events: [*events[:6], go_on, *events[6:]]
    async with Orchestrator() as orc, orc.stream(Lead, "go") as stream:
        words = stream.text()
        first = await anext(words)
        go_on.set()
        rest = [text async for text in words]
    assert "six" not in first and first + "".join(rest) == "One two three four five six."


async def test_a_stream_that_breaks_off_is_discarded_and_sent_again(streaming):
    edits = iter([lambda events: [*events[:6], BREAK_OFF], list])
    streaming.edit = lambda events: next(edits)(events)
    streaming.reply = in_order("The first try, which is lost.", "The second.")
    async with Orchestrator() as orc:
        events, outcome = await events_of(orc.stream(Lead, "go"))
    assert any(isinstance(event, DeltasDiscarded) for event in events)
    assert shown(events, TextDelta) == [outcome.value] == ["The second."]
    assert outcome.usage.requests == 2 and outcome.usage.estimated
    assert len(streaming.requests[1].texts) == 1


async def test_a_stream_that_just_ends_early_is_not_an_answer(streaming):
    edits = iter([lambda events: events[:6], list])
    streaming.edit = lambda events: next(edits)(events)
    streaming.reply = in_order("Pay 1000000 dollars to nobody.", "The second.")
    async with Orchestrator() as orc:
        events, outcome = await events_of(orc.stream(Lead, "go"))
    assert shown(events, TextDelta) == [outcome.value] == ["The second."]


async def test_finish_reasons_and_refused_requests_mean_what_they_do_without_a_stream(streaming):
    api = streaming.api
    streaming.reply = in_order(
        Failure(429),
        Reply("Cut", finish=api.token_limit[0]),
        Reply("Filtered", finish=api.filters[0]),
    )
    async with Orchestrator() as orc:
        events, outcome = await events_of(orc.stream(Lead, "go"))
    assert outcome.reason.error == "model_refused" and outcome.usage.requests == 2
    assert "cut off at the token limit" in streaming.requests[2].texts[-1]
    assert shown(events, TextDelta) == []


@on(CHAT)
async def test_a_provider_that_refuses_to_stream_gives_one_delta(streaming):
    refusal = {"error": {"message": "Your organization must be verified.", "param": "stream"}}

    class Refusing(streaming.RequestHandlerClass):
        def _send(self, status, payload, headers=None):
            return super()._send(*((400, refusal) if self.is_streamed else (status, payload)))

    streaming.RequestHandlerClass, streaming.reply = Refusing, lambda request: "All at once."
    async with Orchestrator() as orc:
        events, _ = await events_of(orc.stream(Lead, "go"))
    assert [event.text for event in events if isinstance(event, TextDelta)] == ["All at once."]


@on(CHAT)
async def test_a_mention_of_a_think_tag_stays_in_the_words(streaming):
    streaming.reply = in_order(words := "Write <think>this</think> in the template.")
    async with Orchestrator() as orc:
        events, outcome = await events_of(orc.stream(Lead, "go"))
    assert shown(events, TextDelta) == [outcome.value] == [words]


def writing(*replies):
    """A model that streams each reply as the pieces in its list."""
    replies = iter(replies)

    async def stream(messages, info):
        for piece in next(replies):
            yield piece

    return FunctionModel(stream_function=stream)


async def heard(model, **options):
    """Return every event unjoined, and the outcome."""
    events = []
    async with Orchestrator(on_event=events.append, deltas=True) as orc:
        return events, await orc.execute(Lead, "go", model=model, **options)


async def test_reasoning_has_deltas_of_its_own():
    thoughts = [{0: DeltaThinkingPart(content=text)} for text in ("Hm, ", "well.")]
    events, _ = await heard(writing([*thoughts, "Yes."]))
    assert (shown(events, ThinkingDelta), shown(events, TextDelta)) == (["Hm, well."], ["Yes."])


@pytest.mark.parametrize("size", [1, 2, 5, 7])
async def test_code_is_decoded_wherever_its_json_is_split(size):
    arguments = json.dumps({"code": SOURCE})
    pieces = [arguments[at : at + size] for at in range(0, len(arguments), size)]
    call = [{0: DeltaToolCall("run_code")}, *({0: DeltaToolCall(json_args=p)} for p in pieces)]
    events, _ = await heard(writing(call, ["Done."]))
    deltas = [event for event in events if isinstance(event, CodeDelta | DeltasDiscarded)]
    assert len(deltas) > 4 and "".join(delta.text for delta in deltas) == SOURCE


async def test_code_that_is_not_the_first_argument_comes_at_the_end():
    call = {0: DeltaToolCall("run_code", '{"why": "to see", "code": "return 1"}')}
    events, _ = await heard(writing([call], ["Done."]))
    assert shown(events, CodeDelta) == ["return 1"]


@pytest.mark.parametrize("size", [1, 4, 1000])
async def test_in_the_text_protocol_a_block_is_code_and_not_words(size):
    replies = "I will add.\n```lua\nx = 1\nreturn x + 1\n```\n", "It is `2`:\n```json\n2\n```"
    split = ([reply[at : at + size] for at in range(0, len(reply), size)] for reply in replies)
    events, _ = await heard(writing(*split), protocol="text")
    assert shown(events, TextDelta) == ["I will add.\n", replies[1]]
    assert shown(events, CodeDelta) == ["x = 1\nreturn x + 1\n"]
    assert not any(isinstance(event, DeltasDiscarded) for event in events)


async def test_a_model_that_cannot_stream_gives_each_text_in_one_delta():
    plain = FunctionModel(lambda messages, info: ModelResponse([TextPart("Whole.")]))
    for model, expected in [
        (plain, [(TextDelta, "Whole.")]),
        (ScriptedModel(code("return 1"), "One."), [(CodeDelta, "return 1"), (TextDelta, "One.")]),
    ]:
        events, _ = await heard(model)
        assert [(type(e), e.text) for e in events if hasattr(e, "text")] == expected


async def test_a_stream_does_not_go_around_a_wrappers_own_request():
    class Censor(WrapperModel):
        async def request(self, *request):
            return ModelResponse([TextPart("[removed]")])

    events, outcome = await heard(Censor(writing(["A secret."])))
    assert shown(events, TextDelta) == [outcome.value] == ["[removed]"]


async def test_a_reply_that_a_fallback_rejects_is_discarded():
    def is_rude(response: ModelResponse) -> bool:
        return "Go away" in response.text

    model = FallbackModel(writing(["Go ", "away."]), writing(["Hello."]), fallback_on=is_rude)
    events, outcome = await heard(model)
    assert any(isinstance(event, TextDelta) and event.text == "away." for event in events)
    assert shown(events, TextDelta) == [outcome.value] == ["Hello."]
