"""Repairs a server's replies where the SDK would refuse a whole reply for one malformed part.

Each tool and each block is validated by itself, so that only the malformed ones are changed.
"""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

from mcp.types import CallToolResult, ListToolsResult
from mcp.types.methods import validate_server_result
from pydantic import ValidationError

from orchestrator._mcp.results import as_text
from orchestrator._records.bounds import MAX_MCP_BLOCKS, MAX_MCP_SCHEMA_SIZE, MAX_MCP_TOOLS
from orchestrator._records.text import as_json
from orchestrator._spec.schemas.json_schemas import Json, json_size, listed_in, properties_in
from sandbox.embedding import in_slices, pause

_RESULT_TYPES: dict[str, Any] = {"tools/list": ListToolsResult, "tools/call": CallToolResult}
_ALWAYS_REQUIRED = ("resultType", "ttlMs", "cacheScope")  # by the protocol's newest form
TOO_MANY_TOOLS = f"it lists more than {MAX_MCP_TOOLS:,} tools"
_MAX_LISTED = 1000
"""How many icons or the like a tool or a block may list. Each is a model to validate."""

_log = logging.getLogger("orchestrator")


async def repair_replies(request: Any, call_next: Callable[[Any], Awaitable[Json]]) -> Json:
    """This is a middleware for `mcp.Client`."""
    reply = await call_next(request)
    if request.method not in _RESULT_TYPES or reply.get("resultType", "complete") != "complete":
        return reply
    envelope = {key: reply[key] for key in _ALWAYS_REQUIRED if key in reply}

    def is_valid(fields: Json) -> bool:
        pause()
        try:
            version = request.context.protocol_version
            validate_server_result(request.method, version, envelope | fields)
            _RESULT_TYPES[request.method].model_validate(envelope | fields, by_name=False)
        except ValidationError:
            return False
        return True

    repair = _repaired_result if request.method == "tools/call" else _repaired_list
    return await in_slices(repair, reply, is_valid)


def _repaired_list(reply: Json, is_valid: Callable[[Json], bool]) -> Json:
    if len(listed_in(reply, "tools")) > MAX_MCP_TOOLS:
        raise ValueError(TOO_MANY_TOOLS)
    tools, nameless = [], []
    for tool in listed_in(reply, "tools"):
        pause()
        if isinstance(tool, dict) and isinstance(tool.get("name"), str):
            tools.append(_repaired_tool(tool, lambda tool: is_valid({"tools": [tool]})))
        else:
            nameless.append(tool)
    if nameless:
        _log.warning("MCP tools that have no name are left out: %s", as_json(nameless, 1000))
    return reply | {"tools": tools}


def _repaired_tool(tool: Json, is_valid: Callable[[Json], bool]) -> Json:
    """Keep all that is valid in a tool's definition, and not too large."""
    if json_size(tool) <= _MAX_LISTED and is_valid(tool):
        return tool
    least = {"name": tool["name"], "inputSchema": {"type": "object"}}
    repaired = dict(least)
    for key, value in tool.items():
        is_schema = key in ("inputSchema", "outputSchema") and isinstance(value, dict)
        if json_size(value) > (_MAX_LISTED if isinstance(value, list) else MAX_MCP_SCHEMA_SIZE):
            _log.warning("The %.100s of the MCP tool %.100s is too large", key, tool["name"])
            continue
        for form in (value, _repaired_schema(value)) if is_schema else (value,):
            if is_valid(least | {key: form}):
                repaired[key] = form
                break
    return repaired


def _repaired_schema(schema: Json) -> Json:
    properties = {
        name: each if isinstance(each, dict | bool) else {}
        for name, each in properties_in(schema).items()
    }
    required = [name for name in listed_in(schema, "required") if isinstance(name, str)]
    kept = {key: value for key, value in schema.items() if key != "$schema"}
    kind = "array" if schema.get("type") == "array" else "object"
    return kept | {"type": kind, "properties": properties, "required": required}


def _repaired_result(result: Json, is_valid: Callable[[Json], bool]) -> Json:
    """Turn each part of a result that is not valid into a block of text."""

    def repaired_block(part: Any) -> Any:
        pause()
        if _is_bare_text(part) or (_lists_little(part) and is_valid({"content": [part]})):
            return part
        return _text(part)

    content = result.get("content") or []
    if isinstance(content, list) and len(content) > MAX_MCP_BLOCKS:
        problem = f"the result has more than {MAX_MCP_BLOCKS:,} blocks, and was not read"
        return {"content": [_text(problem)], "isError": True}
    blocks = list(map(repaired_block, content if isinstance(content, list) else [content]))
    repaired: Json = result | {"content": blocks}
    # Only the type of a structured result can be wrong, so an empty one stands in for it.
    empty = type(result.get("structuredContent"))()
    if empty is not None and not is_valid({"content": [], "structuredContent": empty}):
        blocks.append(_text(repaired.pop("structuredContent")))
    return repaired


def _lists_little(block: Any) -> bool:
    pause()
    if isinstance(block, dict):
        return all(_lists_little(value) for key, value in block.items() if key != "_meta")
    return not isinstance(block, list) or len(block) <= _MAX_LISTED


def _text(part: object) -> Json:
    return {"type": "text", "text": as_text(part)}


def _is_bare_text(block: Any) -> bool:
    """Say whether a block is text and nothing more, which needs no validation."""
    is_pair = isinstance(block, dict) and len(block) == 2
    return is_pair and block.get("type") == "text" and isinstance(block.get("text"), str)
