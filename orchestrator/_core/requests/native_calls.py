"""Accounts for the tools that a provider ran in the course of one attempt at a request."""

from pydantic_ai.messages import ModelResponse

from orchestrator._core.tree.scope import Scope
from orchestrator._model.providers.native_tools import calls_in
from orchestrator._records.text import as_text
from orchestrator._records.trace import PREVIEW_LENGTH


def trace_native_calls(response: ModelResponse, request: Scope, untrusted: list[str]) -> None:
    """Add a node for each call below the request's. A provider does not say how long one took."""

    def preview(value: object) -> str:
        return as_text(request.run.secrets.hide_in_text(as_text(value)), PREVIEW_LENGTH)

    for each in calls_in(response):
        arguments = preview(each.call.args or "") if each.call else ""
        with request.child("tool", each.name, arguments, native=True) as scope:
            if each.name in untrusted:
                scope.expose(each.name)
            if each.result and each.result.outcome == "failed":
                scope.node.fail("failed", preview(each.result.content))
            elif each.result:
                scope.node.result = preview(each.result.content)
            elif response.state in ("incomplete", "interrupted"):
                scope.node.status = "cancelled"
