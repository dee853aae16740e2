import json

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode, format_trace_id
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.models.fallback import FallbackModel

from orchestrator import Agent, Orchestrator, needs_approval
from orchestrator.testing import ScriptedModel
from tests.agents import agent
from tests.provider import CACHED, GEMINI, INPUT, MESSAGES, Reply, in_order, run_code


class Clerk(Agent):
    """You answer."""


@pytest.mark.parametrize("background", [False, True])
async def test_spans_form_one_trace_that_continues_the_callers(traced, background):
    outcome, spans = await traced(background)
    assert {format_trace_id(span.context.trace_id) for span in spans} == {outcome.trace.trace_id}
    by_id = {span.context.span_id: span for span in spans}
    path = [next(span for span in spans if span.name == "own query")]
    while path[-1].parent:
        path.append(by_id[path[-1].parent.span_id])
    assert [span.name for span in reversed(path)] == [
        *("request", "invoke_agent Lead", "execute_tool run_code", "invoke_agent Child"),
        *("execute_tool run_code", "execute_tool look_up", "own query"),
    ]
    errors = [s.attributes["error.type"] for s in spans if s.status.status_code is StatusCode.ERROR]
    assert errors == ["budget_exceeded", "timeout"]
    assert sum(s.attributes.get("gen_ai.usage.input_tokens", 0) for s in spans) == 9


@pytest.mark.parametrize("trace_content", [False, True])
async def test_prompts_and_results_go_into_spans_only_on_request(traced, trace_content):
    _, spans = await traced(trace_content=trace_content)
    assert any("SECRET" in span.to_json() for span in spans) == trace_content


async def requests_of(model=None):
    """Run an agent, and return the attributes of the spans of its requests."""
    exporter, tracing = InMemorySpanExporter(), TracerProvider()
    tracing.add_span_processor(SimpleSpanProcessor(exporter))
    async with Orchestrator(tracer_provider=tracing, trace_content=True) as orc:
        await orc.execute(Clerk, "Add.", **({"model": model} if model else {}))
    return [s.attributes for s in exporter.get_finished_spans() if s.name.startswith("chat ")]


async def test_a_requests_span_has_the_conventions_attributes(provider):
    api = provider.api
    cut_off = Reply("It is", finish=api.token_limit[0])
    provider.reply = in_order([run_code("return 1")], cut_off, "It is 1.")
    spans = await requests_of()
    reasons = [span["gen_ai.response.finish_reasons"] for span in spans]
    assert reasons == [("tool_call",), ("length",), ("stop",)]
    name = {GEMINI: "gcp.gemini", MESSAGES: "anthropic"}.get(api, "openai")
    assert spans[0]["gen_ai.provider.name"] == name
    assert spans[0]["gen_ai.response.model"] == api.model.partition(":")[2]
    assert spans[0]["gen_ai.usage.input_tokens"] == INPUT
    assert spans[0]["gen_ai.usage.cache_read.input_tokens"] == CACHED


async def test_tool_calls_and_their_results_are_parts_of_their_own_kinds(provider):
    provider.reply = in_order(Reply(calls=[run_code("return 1")], call_id="c1"), "One.")
    first, second = await requests_of()
    call = {"type": "tool_call", "id": "c1", "name": "run_code", "arguments": {"code": "return 1"}}
    assert json.loads(first["gen_ai.input.messages"]) == [
        {"role": "user", "parts": [{"type": "text", "content": "Add."}]}
    ]
    assert json.loads(first["gen_ai.output.messages"]) == [
        {"role": "assistant", "parts": [call], "finish_reason": "tool_call"}
    ]
    result = {"type": "tool_call_response", "id": "c1", "response": "Value: 1"}
    assert json.loads(second["gen_ai.input.messages"]) == [{"role": "tool", "parts": [result]}]


async def test_each_fallback_that_is_asked_has_a_span_under_its_own_name():
    down = ScriptedModel(ModelHTTPError(500, "down"), name="down")
    spans = await requests_of(FallbackModel(down, ScriptedModel("done", name="spare")))
    keys = ("gen_ai.request.model", "gen_ai.response.model", "error.type")
    assert [[span.get(key) for key in keys] for span in spans] == [
        ["down", None, "model_error"],
        ["spare", "spare", None],
    ]


async def test_a_pause_is_not_an_error_and_the_decision_is_recorded():
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))

    def wire():
        pass

    async with Orchestrator(tracer_provider=provider, trace_content=True) as orc:
        chat = await orc.start(agent(tools=[needs_approval(wire)]))
        [request] = (await chat.eval("wire()")).pending
        await chat.approve(request.id)
    spans = exporter.get_finished_spans()
    waiting = [span.attributes.get("orchestrator.awaiting_approval") for span in spans]
    assert waiting == [True] * 3 + [None] * 3
    assert spans[3].attributes["orchestrator.approved"] is True
    assert {span.status.status_code for span in spans} == {StatusCode.UNSET}
    assert not any("error" in span.to_json() for span in spans)
