"""Mends a server's replies where the SDK would refuse a whole reply for one malformed part."""

import json
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from mcp.types import CallToolResult, ListToolsResult
from mcp.types.methods import validate_server_result
from pydantic import ValidationError

from orchestrator._spec.json_schemas import Json, listed_in, properties_in

_RESULT_TYPES: dict[str, Any] = {"tools/list": ListToolsResult, "tools/call": CallToolResult}


async def mend_replies(request: Any, call_next: Callable[[Any], Awaitable[Json]]) -> Json:
    """This is a middleware for `mcp.Client`."""
    reply = await call_next(request)
    if request.method not in _RESULT_TYPES or reply.get("resultType", "complete") != "complete":
        return reply

    def is_valid(changed: Json) -> bool:
        try:
            validate_server_result(request.method, request.context.protocol_version, changed)
            _RESULT_TYPES[request.method].model_validate(changed, by_name=False)
        except ValidationError:
            return False
        return True

    if is_valid(reply):
        return reply
    if request.method == "tools/call":
        return _mended_result(reply, is_valid)
    tools = [
        _mended_tool(tool, lambda tool: is_valid(reply | {"tools": [tool]}))
        for tool in listed_in(reply, "tools")
    ]
    return reply | {"tools": [tool for tool in tools if tool]}


def _mended_tool(tool: Any, is_valid: Callable[[Json], bool]) -> Json | None:
    """Keep all that is valid in a tool's definition. Only one with no name is left out."""
    if not isinstance(tool, dict) or not isinstance(tool.get("name"), str):
        logging.getLogger("orchestrator").warning("An MCP tool has no name: %.200r", tool)
        return None
    mended = {"name": tool["name"], "inputSchema": {"type": "object"}}
    for key, value in tool.items():
        is_schema = key in ("inputSchema", "outputSchema") and isinstance(value, dict)
        for form in (value, _mended_schema(value)) if is_schema else (value,):
            if is_valid(mended | {key: form}):
                mended[key] = form
                break
    return mended


def _mended_schema(schema: Json) -> Json:
    properties = {
        name: each if isinstance(each, dict | bool) else {}
        for name, each in properties_in(schema).items()
    }
    required = [name for name in listed_in(schema, "required") if isinstance(name, str)]
    kept = {key: value for key, value in schema.items() if key != "$schema"}
    kind = "array" if schema.get("type") == "array" else "object"
    return kept | {"type": kind, "properties": properties, "required": required}


def _mended_result(result: Json, is_valid: Callable[[Json], bool]) -> Json:
    """Turn each part of a result that is not valid into a block of text."""
    mended: Json = result | {"content": []}
    content = result.get("content") or []
    parts = list(content) if isinstance(content, list) else [content]
    if not is_valid(mended) and "structuredContent" in mended:
        parts.append(_text(mended.pop("structuredContent")))
    envelope = {key: value for key, value in mended.items() if key != "structuredContent"}
    blocks = [part if is_valid(envelope | {"content": [part]}) else _text(part) for part in parts]
    return mended | {"content": blocks}


def _text(part: object) -> Json:
    text = part if isinstance(part, str) else json.dumps(part, ensure_ascii=False)
    return {"type": "text", "text": text}
