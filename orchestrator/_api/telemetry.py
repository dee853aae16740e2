"""Turns events into OpenTelemetry spans, under the GenAI semantic conventions."""

from collections.abc import Mapping
from contextvars import Token
from typing import Any

from opentelemetry import context, trace
from opentelemetry.trace import Span, SpanKind, StatusCode, TracerProvider

from orchestrator._api import span_messages
from orchestrator._records.approvals import AWAITING_APPROVAL
from orchestrator._records.events import Event, ModelExchange, Started
from orchestrator._records.trace import EXPOSED_BY, Node

_OPERATIONS = {
    "agent": ("invoke_agent", "gen_ai.agent.name"),
    "model": ("chat", "gen_ai.request.model"),
    "snippet": ("execute_tool", "gen_ai.tool.name"),
    "tool": ("execute_tool", "gen_ai.tool.name"),
    "group": ("invoke_workflow", "gen_ai.workflow.name"),
}
_PROVIDERS = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "google": "gcp.gemini",
    "google-cloud": "gcp.vertex_ai",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}
"""The conventions' names for the providers that pydantic-ai names differently."""


class Telemetry:
    """Opens a span when a node starts, and closes it when the node ends.

    Both happen in one task, so the span can be the current one in between. That makes it the parent
    of all that follows, including the spans of the user's own tools.
    """

    def __init__(self, provider: TracerProvider | None, with_content: bool) -> None:
        self._tracer = trace.get_tracer("sandboxed-orchestrator", tracer_provider=provider)
        self._with_content = with_content
        self._open: dict[Node, tuple[Span, Token[context.Context]]] = {}

    def __call__(self, event: Event, labels: Mapping[str, str]) -> None:
        if isinstance(event, Started):
            self._start(event.node, labels)
        elif event.node not in self._open:
            return
        elif isinstance(event, ModelExchange):
            span, _ = self._open[event.node]
            span.set_attributes(_response(event))
            if self._with_content:
                span.set_attributes(span_messages.of_request(event))
        else:
            self._end(event.node)

    def _start(self, node: Node, labels: Mapping[str, str]) -> None:
        if node.parent and not node.parent.details.get("span"):
            return
        operation, name_key = _OPERATIONS[node.kind]
        name = "run_code" if node.kind == "snippet" else node.name
        attributes = {"gen_ai.operation.name": operation, name_key: name}
        attributes |= {f"orchestrator.label.{key}": value for key, value in labels.items()}
        if provider := node.details.get("provider"):
            attributes["gen_ai.provider.name"] = _PROVIDERS.get(provider, provider)
        span = self._tracer.start_span(
            f"{operation} {name}",
            kind=SpanKind.CLIENT if node.kind == "model" else SpanKind.INTERNAL,
            attributes=attributes,
        )
        if not span.get_span_context().is_valid:  # with no SDK, an older API drops the parent
            span = trace.NonRecordingSpan(trace.get_current_span().get_span_context())
        if (identity := span.get_span_context()).is_valid:
            node.trace_id = trace.format_trace_id(identity.trace_id)
            node.details["span"] = trace.format_span_id(identity.span_id)
            self._open[node] = span, context.attach(trace.set_span_in_context(span))

    def _end(self, node: Node) -> None:
        span, token = self._open.pop(node)
        context.detach(token)
        span.set_attributes(_outcome(node) | (_content(node) if self._with_content else {}))
        if _has_failed(node):
            # An error's message can quote a prompt or a result.
            shown = node.result if self._with_content else None
            span.set_status(StatusCode.ERROR, shown or node.error or node.status)
        span.end()


def _has_failed(node: Node) -> bool:
    return node.status != "ok" and node.error != AWAITING_APPROVAL


def _response(exchange: ModelExchange) -> dict[str, Any]:
    if not (response := exchange.response):
        return {}
    found = {
        "gen_ai.response.id": response.provider_response_id,
        "gen_ai.response.model": response.model_name,
        "gen_ai.response.finish_reasons": [span_messages.finish_reason(response)],
        "gen_ai.usage.cache_read.input_tokens": response.usage.cache_read_tokens,
        "gen_ai.usage.cache_creation.input_tokens": response.usage.cache_write_tokens,
        "gen_ai.usage.reasoning.output_tokens": response.usage.output_reasoning_tokens,
    }
    return {key: value for key, value in found.items() if value}


def _outcome(node: Node) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if "conversation" in node.details:
        found["gen_ai.conversation.id"] = node.details["conversation"]
    if _has_failed(node):
        found["error.type"] = node.error or node.status
    if node.error == AWAITING_APPROVAL:
        found["orchestrator.awaiting_approval"] = True
    if "approved" in node.details:
        found["orchestrator.approved"] = node.details["approved"]
    if EXPOSED_BY in node.details:
        found["orchestrator.exposed_by"] = node.details[EXPOSED_BY]
    if node.waited:
        found["orchestrator.waited"] = node.waited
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
    found = {} if node.kind == "model" else span_messages.of_turn(node)
    if node.error == AWAITING_APPROVAL:  # it has no answer yet
        found.pop("gen_ai.output.messages", None)
    return found
