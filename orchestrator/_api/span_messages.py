"""The messages in a span, in the JSON form of OpenTelemetry's GenAI semantic conventions."""

import itertools
import json
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from orchestrator._records.events import ModelExchange
from orchestrator._records.text import as_text
from orchestrator._records.trace import PREVIEW_LENGTH, Node

if TYPE_CHECKING:
    from pydantic_ai.messages import ModelResponse


def of_turn(node: Node) -> dict[str, str]:
    """Return the attributes for an agent's task and its answer."""
    answer = {"role": "assistant", "parts": [_text(node.result)]}
    answer["finish_reason"] = "stop" if node.status == "ok" else "error"
    return {
        "gen_ai.input.messages": json.dumps([{"role": "user", "parts": [_text(node.input)]}]),
        "gen_ai.output.messages": json.dumps([answer]),
    }


def of_request(exchange: ModelExchange) -> dict[str, str]:
    """Return the attributes for what is new in a request, and for its response.

    The spans before this one have the rest of the history.
    """
    sent = [
        {"role": role, "parts": [*map(_part, parts)]}
        for role, parts in itertools.groupby(exchange.sent.parts, _role)
    ]
    found = {"gen_ai.input.messages": json.dumps(sent)}
    if response := exchange.response:
        reply = {"role": "assistant", "parts": [*map(_part, response.parts)]}
        reply["finish_reason"] = finish_reason(response)
        found["gen_ai.output.messages"] = json.dumps([reply])
    return found


def finish_reason(response: "ModelResponse") -> str:
    # Some providers say `stop` after a tool call too.
    if response.finish_reason in (None, "stop") and response.tool_calls:
        return "tool_call"
    given = response.finish_reason or (response.provider_details or {}).get("finish_reason")
    return given or ("stop" if response.state == "complete" else "error")


def _role(part: Any) -> str:
    return {"tool-return": "tool", "user-prompt": "user"}.get(part.part_kind, "assistant")


def _part(part: Any) -> dict[str, Any]:
    match part.part_kind:
        case "tool-call" | "builtin-tool-call":
            call = {"type": "tool_call", "id": part.tool_call_id, "name": part.tool_name}
            return call | {"arguments": _arguments(part.args)}
        case "tool-return" | "builtin-tool-return":
            result = as_text(part.content, PREVIEW_LENGTH)
            return {"type": "tool_call_response", "id": part.tool_call_id, "response": result}
        case "thinking":
            return _text(part.content) | {"type": "reasoning"}
    return _text(getattr(part, "content", ""))


def _arguments(arguments: object) -> object:
    """Return a call's arguments as data, or as text if they are too long or are not JSON."""
    text = as_text(arguments or {}, PREVIEW_LENGTH)
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


def _text(content: object) -> dict[str, Any]:
    return {"type": "text", "content": as_text(content, PREVIEW_LENGTH)}
