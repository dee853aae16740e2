import pytest
from opentelemetry.trace import StatusCode, format_trace_id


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
