from contextlib import nullcontext

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode, format_trace_id

from orchestrator import Budget, Orchestrator, delegate_to
from orchestrator.testing import code
from tests.orchestrating.agents import Held, agent

SCRIPT = "AgentTool.parallel{{Child, 'SECRET'}, {Child, 'b'}}; AgentTool.call(Held, 'wait')"


@pytest.fixture
def traced():
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracer = provider.get_tracer("the application")

    def look_up(word):
        with tracer.start_as_current_span("own query"):
            return word

    async def traced(background=False, **options):
        Child = agent("Child", code("finish(look_up('SECRET'))"), tools=[look_up], tokens=(7, 3))
        sites = [
            delegate_to(Child, budget=Budget(max_calls=1)),
            delegate_to(Held(), budget=Budget(timeout=0.01)),
        ]
        Lead = agent("Lead", code(SCRIPT), "SECRET", agents=sites, tokens=(1, 1))
        orc = Orchestrator(tracer_provider=provider, **options)
        async with nullcontext() if background else orc:
            with tracer.start_as_current_span("request"):
                outcome = await orc.execute(Lead, "SECRET")
        return outcome, exporter.get_finished_spans()

    return traced


def outline(node):
    return [f"{node.kind} {node.name} {node.error or node.status}", *map(outline, node.children)]


async def test_the_trace_is_the_whole_tree_with_its_refusals_and_timeouts(traced):
    outcome, _ = await traced()
    request = ["model scripted ok"]
    assert outline(outcome.trace) == [
        "agent Lead ok",
        request,
        [
            "snippet lua ok",
            ["agent Child ok", request, ["snippet lua ok", ["tool look_up ok"]]],
            ["agent Child budget_exceeded"],
            ["agent Held timeout"],
        ],
        request,
    ]
    for node in outcome.trace.walk():
        assert node.trace_id == outcome.trace.trace_id
        assert all(node.started <= c.started <= c.ended <= node.ended for c in node.children)
    assert [node.usage.tokens for node in outcome.trace.children] == [2, 10, 2]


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


async def test_a_flood_of_calls_cannot_grow_the_trace_without_bound():
    async def nothing():
        pass

    async with Orchestrator() as orc:
        outcome = await orc.eval(agent(tools=[nothing]), "for i = 1, 10005 do nothing() end")
    [snippet] = outcome.trace.children
    assert (len(snippet.children), snippet.omitted) == (10_000, 5)
