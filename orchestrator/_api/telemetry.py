"""Turns events into OpenTelemetry spans, under the GenAI semantic conventions."""

import json
from contextvars import Token
from typing import Any

from opentelemetry import context, trace
from opentelemetry.trace import Span, SpanKind, StatusCode, TracerProvider

from orchestrator._records.events import Event, Started
from orchestrator._records.trace import Node

_OPERATIONS = {
    "agent": ("invoke_agent", "gen_ai.agent.name"),
    "model": ("chat", "gen_ai.request.model"),
    "snippet": ("execute_tool", "gen_ai.tool.name"),
    "tool": ("execute_tool", "gen_ai.tool.name"),
    "group": ("invoke_workflow", "gen_ai.workflow.name"),
}
_DETAILS = {"provider": "gen_ai.provider.name", "conversation": "gen_ai.conversation.id"}


class Telemetry:
    """Opens a span when a node starts, and closes it when the node ends.

    Both happen in one task, so the span can be the current one in between. That makes it the parent
    of all that follows, including the spans of the user's own tools.
    """

    def __init__(self, provider: TracerProvider | None, with_content: bool) -> None:
        self._tracer = trace.get_tracer("sandboxed-orchestrator", tracer_provider=provider)
        self._with_content = with_content
        self._open: dict[Node, tuple[Span, Token[context.Context]]] = {}

    def __call__(self, event: Event) -> None:
        if isinstance(event, Started):
            self._start(event.node)
        elif event.node in self._open:
            self._end(event.node)

    def _start(self, node: Node) -> None:
        if node.parent and not node.parent.details.get("span"):
            return
        operation, name_key = _OPERATIONS[node.kind]
        name = "run_code" if node.kind == "snippet" else node.name
        span = self._tracer.start_span(
            f"{operation} {name}",
            kind=SpanKind.CLIENT if node.kind == "model" else SpanKind.INTERNAL,
            attributes={"gen_ai.operation.name": operation, name_key: name},
        )
        if (identity := span.get_span_context()).is_valid:
            node.trace_id = trace.format_trace_id(identity.trace_id)
            node.details["span"] = trace.format_span_id(identity.span_id)
            self._open[node] = span, context.attach(trace.set_span_in_context(span))

    def _end(self, node: Node) -> None:
        span, token = self._open.pop(node)
        context.detach(token)
        span.set_attributes(_outcome(node) | (_content(node) if self._with_content else {}))
        if node.status != "ok":
            # An error's message can quote a prompt or a result.
            shown = node.result if self._with_content else None
            span.set_status(StatusCode.ERROR, shown or node.error or node.status)
        span.end()


def _outcome(node: Node) -> dict[str, Any]:
    found: dict[str, Any] = {
        key: node.details[d] for d, key in _DETAILS.items() if d in node.details
    }
    if node.status != "ok":
        found["error.type"] = node.error or node.status
    if node.usage.requests:
        # Only requests use the standard names, so that summing a trace counts nothing twice.
        prefix = "gen_ai.usage" if node.kind == "model" else "orchestrator.usage"
        found[f"{prefix}.input_tokens"] = node.usage.input_tokens
        found[f"{prefix}.output_tokens"] = node.usage.output_tokens
        found["orchestrator.usage.estimated"] = node.usage.estimated
        if node.usage.cost is not None:
            found["orchestrator.usage.cost"] = node.usage.cost
    return found


def _content(node: Node) -> dict[str, Any]:
    if node.kind in ("snippet", "tool"):
        return {"gen_ai.tool.call.arguments": node.input, "gen_ai.tool.call.result": node.result}
    return {
        "gen_ai.input.messages": _messages("user", node.input),
        "gen_ai.output.messages": _messages("assistant", node.result),
    }


def _messages(role: str, text: str) -> str:
    return json.dumps([{"role": role, "parts": [{"type": "text", "content": text}]}])
