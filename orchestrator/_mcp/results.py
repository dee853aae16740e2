"""Turns an MCP tool's result into what a snippet gets, and leaves out only what is said twice."""

import io
import json
from collections.abc import Iterator
from typing import Any

from mcp.types import CallToolResult, ContentBlock, TextContent

from orchestrator._spec.declarations.tools import ValueWithNote
from orchestrator._spec.schemas.json_schemas import (
    Json,
    forms_of,
    properties_in,
    with_definitions_apart,
)
from sandbox.embedding import pause, split_images

_CONTENT_FIELD = "_content"
_encoder = json.JSONEncoder(ensure_ascii=False)


class ToolError(Exception):
    """The server ran the tool, and it failed."""


class ToolResults:
    def __init__(self, output_schema: Json | None) -> None:
        unwrapped = _unwrapped(output_schema) if output_schema else None
        self.schema = unwrapped or output_schema
        """The schema of the value that a snippet gets."""
        self._is_wrapped = bool(unwrapped)

    def value(self, result: CallToolResult) -> object:
        """Return the result's value, or raise `ToolError`."""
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
            said, images = split_images(more)
            return ValueWithNote(value, "\n".join(map(as_text, said)), images)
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


def with_details(message: str, details: object) -> str:
    return message if details is None else f"{message} {as_text(details)}".strip()


def _failure(blocks: list[Any], structured: Any) -> str:
    said = blocks if structured is None else _not_repeated(blocks, structured, structured)
    message = with_details(" ".join(map(as_text, split_images(said)[0])), structured)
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


def as_text(value: object) -> str:
    text = io.StringIO()
    for piece in [value] if isinstance(value, str) else _encoder.iterencode(value):
        pause()
        text.write(piece)
    return text.getvalue()
