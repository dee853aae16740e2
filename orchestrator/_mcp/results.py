"""Reads all that an MCP server sends: its list of tools, their results, and its errors.

The server chooses the sizes, so the work is done in slices.
"""

import io
import json
import logging
import re
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

from mcp import Client, MCPError
from mcp.shared.exceptions import ConnectionClosedError, RequestTimeoutError
from mcp.types import (
    INVALID_PARAMS,
    CallToolResult,
    ContentBlock,
    ListToolsResult,
    TextContent,
    Tool,
)
from mcp.types.methods import validate_server_result
from pydantic import ValidationError

from orchestrator._records.bounds import (
    MAX_MCP_BLOCKS,
    MAX_MCP_LIST_SIZE,
    MAX_MCP_SCHEMA_SIZE,
    MAX_MCP_TOOLS,
)
from orchestrator._records.text import as_json
from orchestrator._spec.declarations.tools import ValueWithNote
from orchestrator._spec.reading.names import usable_names
from orchestrator._spec.validation.json_schemas import (
    HOW_SIZE_IS_COUNTED,
    Json,
    forms_of,
    json_size,
    listed_in,
    properties_in,
    with_definitions_apart,
)
from sandbox.embedding import cut, in_slices, pause, split_images

T = TypeVar("T")

_RESULT_TYPES: dict[str, Any] = {"tools/list": ListToolsResult, "tools/call": CallToolResult}
_ALWAYS_REQUIRED = ("resultType", "ttlMs", "cacheScope")  # by the protocol's newest form
_TOO_MANY_TOOLS = f"it lists more than {MAX_MCP_TOOLS:,} tools"
_CONTENT_FIELD = "_content"
_DESCRIPTION_LENGTH = 100_000
_MAX_LISTED = 1000
"""How many icons or the like a tool or a block may list. Each is a model to validate."""

_encoder = json.JSONEncoder(ensure_ascii=False)
_log = logging.getLogger("orchestrator")


async def repair_replies(request: Any, call_next: Callable[[Any], Awaitable[Json]]) -> Json:
    """Repair a reply that the SDK would refuse whole for one malformed part. It is a middleware.

    Each tool and each block is validated by itself, so that only the malformed ones are changed.
    """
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
        raise ValueError(_TOO_MANY_TOOLS)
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
    return {"type": "text", "text": _as_text(part)}


def _is_bare_text(block: Any) -> bool:
    """Say whether a block is text and nothing more, which needs no validation."""
    is_pair = isinstance(block, dict) and len(block) == 2
    return is_pair and block.get("type") == "text" and isinstance(block.get("text"), str)


async def read_tools(client: Client, read: Callable[[Tool, str], T | None]) -> list[T]:
    """List a server's tools, and return what `read` makes of each and of its name in a snippet."""
    by_name: dict[str, Tool] = {}
    cursor, cursors, size = None, set[str | None](), 0.0
    while cursor not in cursors:
        cursors.add(cursor)
        try:
            page = await client.list_tools(cursor=cursor, cache_mode="bypass")
        except MCPError as error:
            if cursor == "" and error.code == INVALID_PARAMS:  # an older server's way to end a list
                break
            raise
        tools, cursor = page.tools, page.next_cursor
        by_name |= {tool.name: tool for tool in tools}
        size += await in_slices(json_size, [cursor, *map(vars, tools)])
        if len(by_name) > MAX_MCP_TOOLS:
            raise ValueError(_TOO_MANY_TOOLS)
        if size > MAX_MCP_LIST_SIZE:
            raise ValueError(
                f"its list of tools has a size of over {MAX_MCP_LIST_SIZE:,} "
                f"({HOW_SIZE_IS_COUNTED})"
            )
    # They are sorted so that the server's order affects neither prompts nor names.
    names = sorted(by_name, key=lambda name: (not name.isidentifier(), name))
    made = map(read, (by_name[name] for name in names), usable_names(names))
    return await in_slices(lambda: [each for each in made if each])


def cleaned(description: str | None) -> str:
    """Remove a docstring's indentation. `inspect.cleandoc` takes too long for many short lines."""
    pause()
    text = cut(description or "", _DESCRIPTION_LENGTH).expandtabs()
    margin = min(re.findall(r"\n( *)\S", text), key=len, default="")
    return text.replace(f"\n{margin}", "\n").strip()


class ToolError(Exception):
    """The server ran the tool, and it failed."""


class ToolResults:
    def __init__(self, output_schema: Json | None) -> None:
        unwrapped = _unwrapped(output_schema) if output_schema else None
        self.schema = unwrapped or output_schema
        """The schema of the value that a snippet gets."""
        self._is_wrapped = bool(unwrapped)

    async def read(self, result: CallToolResult) -> object:
        """Return what a snippet gets, or raise `ToolError`. Only what is said twice is left out."""
        return await in_slices(self._value, result)

    def _value(self, result: CallToolResult) -> object:
        blocks, structured = list(map(_plain, result.content)), result.structured_content
        if result.is_error:
            raise ToolError(_failure(blocks, structured))
        if structured is None:
            return _one_or_all(blocks)
        value, other_fields = self._unwrap(structured)
        more = _not_repeated(blocks, structured, value) + ([other_fields] if other_fields else [])
        if not more:
            return value
        if not isinstance(value, dict) or _is_mapping(self.schema):
            said, media = split_images(more)
            return ValueWithNote(value, "\n".join(map(_as_text, said)), media)
        field = _CONTENT_FIELD
        while field in value:
            pause()
            field = f"_{field}"
        return value | {field: _one_or_all(more)}

    def _unwrap(self, structured: Any) -> tuple[Any, Json]:
        """Return the value, and any fields that its wrapper has beside it."""
        if self._is_wrapped and isinstance(structured, dict):
            others = structured.copy()
            others.pop("result", None)
            if "result" in structured or not others:
                return structured.get("result"), others
        return structured, {}


async def explained(error: MCPError) -> MCPError:
    message = await in_slices(_with_details, error.message, error.data)
    if isinstance(error, ConnectionClosedError | RequestTimeoutError):
        message += ". The server may or may not have run the call."
    error.error = error.error.model_copy(update={"message": message})
    return error


def _with_details(message: str, details: object) -> str:
    return message if details is None else f"{message} {_as_text(details)}".strip()


def _failure(blocks: list[Any], structured: Any) -> str:
    said = blocks if structured is None else _not_repeated(blocks, structured, structured)
    message = _with_details(" ".join(map(_as_text, split_images(said)[0])), structured)
    return message or "the tool failed, and gave no reason"


def _unwrapped(schema: Json) -> Json | None:
    """Return the real result's schema, if an output schema is only the SDK's wrapper around it.

    A structured result must be an object, so the SDK wraps any other value as `{"result": value}`.
    The wrapper's schema has no title or, in older versions, a title such as `addOutput`.
    """
    if list(properties_in(schema)) != ["result"]:
        return None
    if not str(schema.get("title", "Output")).endswith("Output"):
        return None
    wrapper, definitions = with_definitions_apart(schema)
    result = wrapper["properties"]["result"]
    return (result if isinstance(result, dict) else {}) | {"$defs": definitions}


def _is_mapping(schema: Json | None) -> bool:
    """Say whether an object's keys are data. A snippet would take an added field for an entry."""
    for form in forms_of(schema or {}):
        entries = form.get("additionalProperties")
        if isinstance(entries, dict) and entries and not properties_in(form):
            return True
    return False


def _not_repeated(blocks: list[Any], structured: Any, value: Any) -> list[Any]:
    """Leave out the blocks that servers add for clients that cannot read a structured result."""
    items = list(_items_in(value))  # the Python SDK writes a block for each item of a list
    if len(items) == len(blocks) and all(map(_repeats, blocks, ([item] for item in items))):
        return []
    # Others write the one field that matters, such as the text of a file.
    fields = structured.values() if isinstance(structured, dict) and len(blocks) == 1 else ()
    return [block for block in blocks if not _repeats(block, [structured, value, *fields])]


def _items_in(value: Any) -> Iterator[Any]:
    pause()
    if isinstance(value, list):
        for item in value:
            yield from _items_in(item)
    elif value is not None:
        yield value


def _repeats(block: Any, values: list[Any]) -> bool:
    """Say whether a block is blank, or is one of the values, either as it is or as JSON."""
    pause()
    if block in values or block == "":
        return True
    try:
        parsed = _decoder.decode(block)
    except (TypeError, ValueError, RecursionError):
        return False
    return any(_is_part_of(parsed, value) for value in values)


def _after_a_pause(record: Json) -> Json:
    pause()
    return record


_decoder = json.JSONDecoder(object_hook=_after_a_pause)


def _is_part_of(part: Any, whole: Any) -> bool:
    """A structured result may have more fields than its text, because defaults were filled in."""
    pause()
    if isinstance(part, dict) and isinstance(whole, dict):
        return all(key in whole and _is_part_of(each, whole[key]) for key, each in part.items())
    if isinstance(part, list) and isinstance(whole, list):
        return len(part) == len(whole) and all(map(_is_part_of, part, whole))
    return bool(part == whole)


def _plain(block: ContentBlock) -> Any:
    pause()
    if isinstance(block, TextContent):
        return block.text
    return block.model_dump(exclude_none=True, mode="json")


def _one_or_all(blocks: list[Any]) -> Any:
    return blocks[0] if len(blocks) == 1 else blocks or None


def _as_text(value: object) -> str:
    text = io.StringIO()
    for piece in [value] if isinstance(value, str) else _encoder.iterencode(value):
        pause()
        text.write(piece)
    return text.getvalue()
