"""Checks arguments against the JSON Schema of an MCP or pydantic-ai tool, as far as we can.

The rest is left to the tool's server, or to its own validator.
"""

import functools
import json
from contextlib import suppress
from typing import Any

from orchestrator._spec.validation.inputs import by_name
from orchestrator._spec.validation.json_checker import JsonChecker, Uncheckable
from orchestrator._spec.validation.json_schemas import (
    HOW_SIZE_IS_COUNTED,
    Json,
    all_properties,
    branches_in,
    json_size,
    listed_in,
    parts_of,
    properties_in,
    required_in,
    rewrite,
    with_definitions_apart,
)
from sandbox.embedding import Mismatch, check_known_parts, pause, sendable, text_in, to_plain

DEFAULT_MAX_SIZE = 100_000
_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_SIZES = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")

_encode = json.JSONEncoder(allow_nan=False).encode


class ToolArguments:
    """Turns a snippet's arguments into JSON data for a tool, which has the last word on them."""

    def __init__(self, name: str, schema: Json, max_size: int | None) -> None:
        self._name = name
        self._schema = schema
        self._max_size = max_size
        self._checker: JsonChecker | None = None

    def bind(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Return the arguments by name, or raise `TypeError` if they certainly do not fit."""
        arguments = by_name(self._schema, args, kwargs)
        try:
            arguments = to_plain(arguments, outer_levels=1)  # this turns DataFrames into records
            self._check_size(arguments)
            arguments = self._checked(arguments)
            self._check_size(arguments)  # a repair may have turned text into many values
            return _as_sent(arguments)
        except Mismatch as error:
            raise self._bad_call(error) from None
        except ValueError as error:
            raise TypeError(f"bad call to {self._name}: {error}") from None

    def check_ahead(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        """Raise the `TypeError` that `bind` is sure to, given the arguments of a `WrittenCall`."""
        try:
            check_known_parts(self._checked, by_name(self._schema, args, kwargs))
        except Mismatch as error:
            raise self._bad_call(error) from None

    def _checked(self, arguments: Any) -> Any:
        self._checker = self._checker or JsonChecker(checkable_part(self._schema))
        with suppress(Uncheckable):  # such as a schema that refers to itself without end
            return self._checker.check(arguments)
        return arguments

    def _bad_call(self, error: Mismatch) -> TypeError:
        takes = ", ".join(all_properties(self._schema)) or "nothing"
        return TypeError(f"bad call to {self._name}: {error}. It takes {takes}.")

    def _check_size(self, arguments: Json) -> None:
        if self._max_size is not None and (size := json_size(arguments)) > self._max_size:
            raise ValueError(
                f"the arguments have a size of {size:,.0f}, and the limit is {self._max_size:,} "
                f"({HOW_SIZE_IS_COUNTED}). Send less in each call."
            )


def checkable_part(schema: Json) -> Json:
    """Return what we check of a schema. It is valid in draft 2020-12, whatever `schema` holds."""
    body, definitions = with_definitions_apart(schema)
    known = {f"#/$defs/{name}" for name in definitions}
    loosen = functools.partial(_checkable, references=known)
    try:
        checkable = {name: rewrite(_schema(each), loosen) for name, each in definitions.items()}
        return _with_intersections_open(rewrite(body, loosen) | {"$defs": checkable})
    except RecursionError:  # it is nested too deeply to read
        return {}


def _as_sent(value: Any) -> Any:
    """Put a value in JSON's terms. The SDK would send a NaN as null, without an error."""
    pause()
    if isinstance(value, dict):
        sent = {_as_key(_as_sent(key)): _as_sent(item) for key, item in value.items()}
        if len(sent) < len(value):
            raise ValueError("two keys of a map are the same in JSON, where every key is text")
        return sent
    if isinstance(value, list):
        return list(map(_as_sent, value))
    if isinstance(value, str | bytes):
        return sendable(value) if isinstance(value, str) else text_in(value) or value.decode()
    _encode(value)  # this raises for a number that JSON cannot hold
    return value


def _as_key(key: object) -> str:
    return key if isinstance(key, str) else _encode(key)


def _with_intersections_open(schema: Json) -> Json:
    """Open every object, if the schema has an intersection.

    Generators close each part of an `allOf`, so that each refuses the fields of the others. The
    server checks with its own types, and accepts them.
    """
    if all(len(listed_in(part, "allOf")) < 2 for part in parts_of(schema)):
        return schema
    closed = ("additionalProperties", False)
    opened: Json = rewrite(schema, lambda part: dict(x for x in part.items() if x != closed))
    return opened


def _checkable(schema: Json, references: set[str]) -> Json:
    """Keep the keywords of one schema that are well formed, and that mean what the server means.

    A `pattern` is JavaScript's or Go's, and Python reads it differently. `multipleOf` depends on
    rounding. `not`, `if` and the like would refuse too much once the schemas in them were loosened.
    """
    kept = _types(schema) | _objects(schema) | _arrays(schema) | _branches(schema)
    kept |= {key: schema[key] for key in _BOUNDS if type(schema.get(key)) in (int, float)}
    kept |= {
        key: schema[key] for key in _SIZES if type(schema.get(key)) is int and schema[key] >= 0
    }
    if values := listed_in(schema, "enum"):
        kept["enum"] = values
    if "const" in schema:
        kept["const"] = schema["const"]
    if str(schema.get("$ref")) in references:
        kept["$ref"] = schema["$ref"]
    if schema.get("nullable") is not True:  # OpenAPI's way to allow null
        return kept
    if "type" in kept and kept.keys().isdisjoint(("enum", "const", "$ref", "allOf")):
        return kept | {"type": [*kept["type"], "null"]}
    return {"anyOf": [kept, {"type": "null"}]}


def _types(schema: Json) -> Json:
    # With no type, Lua's empty table would pass as a list where an object is meant.
    named = schema.get("type", ["object", "null"] if properties_in(schema) else [])
    kinds = named if isinstance(named, list) else [named]
    if not kinds or any(kind not in _TYPES for kind in kinds):
        return {}
    return {"type": list(dict.fromkeys(kinds))}


def _objects(schema: Json) -> Json:
    properties = {name: _schema(each) for name, each in properties_in(schema).items()}
    needed = [name for name in required_in(schema) if not _is_filled_in(properties.get(name))]
    kept: Json = {"properties": properties, "required": needed}
    if "additionalProperties" in schema and "patternProperties" not in schema:
        kept["additionalProperties"] = _schema(schema["additionalProperties"])
    return {key: value for key, value in kept.items() if value or value is False}


def _is_filled_in(field: Any) -> bool:
    """Generators list such fields as required, although the server supplies them itself."""
    return isinstance(field, dict) and ("default" in field or field.get("readOnly") is True)


def _arrays(schema: Json) -> Json:
    first, rest = listed_in(schema, "prefixItems"), schema.get("items")
    if isinstance(rest, list):  # a tuple in draft 7
        first, rest = rest, schema.get("additionalItems")
    kept: Json = {"prefixItems": list(map(_schema, first))} if first else {}
    return kept if rest is None else kept | {"items": _schema(rest)}


def _branches(schema: Json) -> Json:
    # Several branches of a `oneOf` may fit once they are loosened, so it is read as `anyOf`.
    found = {"allOf": listed_in(schema, "allOf"), "anyOf": branches_in(schema)}
    return {keyword: list(map(_schema, parts)) for keyword, parts in found.items() if parts}


def _schema(value: Any) -> Any:
    return value if isinstance(value, dict | bool) else True
