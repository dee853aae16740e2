"""Reads JSON Schemas as people and servers really write them. No function here raises.

A schema may come from an MCP server, so the functions pause, and follow references only so far.
"""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeAlias

from sandbox.embedding import pause

Json: TypeAlias = dict[str, Any]

_MAX_MERGED = 64
_MAX_FORMS = 256
_MAX_FIELDS_IN_FORMS = 100_000
_NAME_LENGTH = 200
_HOLD_SCHEMAS = (
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
)
_HOLD_NAMED_SCHEMAS = (
    *("properties", "patternProperties", "dependentSchemas", "dependencies"),
    *("$defs", "definitions"),
)


def resolve(reference: object, root: Json) -> Any:
    """Return the schema that a `$ref` names, or `None` if it is not in `root`."""
    from referencing import Registry  # it is slow to import, and most schemas have no reference

    for draft in _drafts():
        pause()
        with suppress(Exception):  # a malformed schema makes the library fail in many ways
            resolver = Registry[Any]().resolver_with_root(draft.create_resource(root))
            return resolver.lookup(str(reference)).contents
    return None


@functools.cache
def _drafts() -> list[Any]:
    """List the drafts to try. They pause as they search a schema for an id or an anchor."""
    from referencing import Specification
    from referencing.jsonschema import DRAFT7, DRAFT202012

    def pausing(draft: Any) -> Any:
        def id_of(schema: Any) -> Any:
            pause()
            return draft.id_of(schema)

        return Specification(  # type: ignore[call-arg]  # mypy cannot see its fields
            name=draft.name,
            id_of=id_of,
            subresources_of=draft.subresources_of,
            maybe_in_subresource=draft.maybe_in_subresource,
            anchors_in=lambda _, schema: draft.anchors_in(schema),
        )

    return [pausing(DRAFT202012), pausing(DRAFT7)]  # only 7 can look inside a list of `items`


def flatten(schema: Any, root: Json) -> Json:
    """Merge a schema with those that its `$ref` and `allOf` bring in, for reading its fields."""
    merged: Json = {}
    parts = [schema]
    for part in parts:
        if not isinstance(part, dict):
            continue
        merged = merge(merged, part)
        brought = [resolve(part["$ref"], root)] if "$ref" in part else []
        for each in (*brought, *listed_in(part, "allOf")):
            pause()
            if len(parts) < _MAX_MERGED and not any(each is seen for seen in parts):
                parts.append(each)
    return {key: value for key, value in merged.items() if key not in ("$ref", "allOf")}


def merge(first: Json, second: Json) -> Json:
    """Combine the fields and the unions of two schemas. For other keywords, the first wins."""
    pause()
    merged = second | first
    if "properties" in merged:
        merged["properties"] = properties_in(first) or properties_in(second)
    if properties_in(first) and properties_in(second):
        properties = dict(properties_in(first))
        for name, added in properties_in(second).items():
            pause()
            properties[name] = _both(properties[name], added) if name in properties else added
        merged["properties"] = properties
    if "required" in merged:
        merged["required"] = list(required_in(first) | required_in(second))
    if branches_in(first) and branches_in(second):
        other = {"anyOf": branches_in(second)}
        branches = branches_in(first)[:_MAX_FORMS]
        merged["anyOf"] = [{"allOf": [branch, other]} for branch in branches]
    return merged


def _both(first: Any, second: Any) -> Json:
    """Join two declarations of one property, and keep what either says about the property."""
    declared = [each for each in (second, first) if isinstance(each, dict)]
    keys = ("description", "default")
    notes = {key: each[key] for each in declared for key in keys if key in each}
    return notes | {"allOf": [first, second]}


def branches_in(schema: Json) -> list[Any]:
    return listed_in(schema, "anyOf") or listed_in(schema, "oneOf")


def alternatives(flat: Json, root: Json) -> Iterator[Any]:
    """Yield the branches of a flattened schema's `anyOf` or `oneOf`, with the shared fields."""
    keys = ("type", "properties", "required", "items")
    shared: Json = {key: flat[key] for key in keys if key in flat}
    for each in branches_in(flat):
        yield merge(shared, flatten(each, root)) if shared else each


def forms_of(schema: Any, root: Json | None = None) -> list[Json]:
    """List the flattened schemas that a value may fit, through unions at any depth."""
    root = schema if root is None else root
    forms: list[Json] = []
    waiting, steps, fields = [iter([schema])], 0, 0
    # A union may contain itself, and each of its branches has a copy of the shared fields.
    while waiting and steps < _MAX_FORMS and fields < _MAX_FIELDS_IN_FORMS:
        for each in waiting[-1]:
            flat = flatten(each, root)
            steps += 1
            fields += len(flat) + len(properties_in(flat)) + len(listed_in(flat, "required"))
            if branches_in(flat):
                waiting.append(alternatives(flat, root))
            else:
                forms.append(flat)
            break
        else:
            waiting.pop()
    return forms


def all_properties(schema: Json) -> Json:
    """Return every property that an object can have, in any of its branches."""
    found = dict(properties_in(flatten(schema, schema)))
    for form in forms_of(schema):
        pause()
        for name, each in properties_in(form).items():
            found.setdefault(name, each)
    return found


def types_of(schema: Any, root: Json) -> set[str]:
    """Find the JSON types that a schema or its branches name."""
    found = set[str]()
    for each in forms_of(schema, root):
        pause()
        named = each.get("type", "object" if "properties" in each else None)
        found |= {str(kind) for kind in (named if isinstance(named, list) else [named]) if kind}
    return found


def properties_in(schema: Json) -> Json:
    found = schema.get("properties")
    return found if isinstance(found, dict) else {}


def required_in(schema: Json) -> dict[str, None]:
    """Return the names of the required fields, as a set that keeps their order."""
    return {name: None for name in listed_in(schema, "required") if isinstance(name, str)}


def listed_in(schema: Json, keyword: str) -> list[Any]:
    found = schema.get(keyword)
    return found if isinstance(found, list) else []


def rewrite(schema: Any, change: Callable[[Json], Json]) -> Any:
    """Copy a schema, with `change` applied to it and to each schema inside it.

    Keywords that hold data, such as `const` and `default`, are left alone.
    """
    pause()
    if isinstance(schema, list):
        return [rewrite(each, change) for each in schema]
    if not isinstance(schema, dict):
        return schema
    copy = dict(change(schema))
    for key, value in copy.items():
        if key in _HOLD_SCHEMAS:
            copy[key] = rewrite(value, change)
        elif key in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            copy[key] = {name: rewrite(each, change) for name, each in value.items()}
    return copy


def parts_of(schema: Any) -> list[Json]:
    """List a schema and each schema inside it."""
    parts: list[Json] = []

    def note(part: Json) -> Json:
        parts.append(part)
        return part

    rewrite(schema, note)
    return parts


def with_definitions_apart(schema: Json) -> tuple[Json, Json]:
    """Split a schema from its definitions, so that it can be put inside another schema.

    Every reference then points into `#/$defs`, which is also the only place that providers read.
    """
    names: dict[int, str] = {}  # by the target's id, since a reference has many spellings
    taken = set[str]()
    waiting: list[tuple[str, Any]] = []
    target_of = functools.cache(lambda reference: resolve(reference, schema))

    def change(part: Json) -> Json:
        dropped = ("$defs", "definitions", "$id", "$anchor", "$schema")
        part = {key: value for key, value in part.items() if key not in dropped}
        reference = part.get("$ref")
        if not isinstance(reference, str) or (target := target_of(reference)) is None:
            return part
        if id(target) not in names:
            last_step = reference.rpartition("/")[2][:_NAME_LENGTH]
            name = re.sub(r"[^\w-]", "", last_step, flags=re.ASCII) or "Root"
            while name in taken:
                name += f"_{len(taken)}"
            names[id(target)] = name
            taken.add(name)
            waiting.append((name, target))
        return part | {"$ref": f"#/$defs/{names[id(target)]}"}

    body, definitions = rewrite(schema, change), {}
    for name, target in waiting:
        definitions[name] = rewrite(target, change)
    return body, definitions


_CHARACTERS_PER_VALUE = 100
HOW_SIZE_IS_COUNTED = f"each value counts as 1, and so do {_CHARACTERS_PER_VALUE} characters"


def json_size(data: Any) -> float:
    pause()
    if isinstance(data, dict):
        return 1 + sum(json_size(key) - 1 + json_size(value) for key, value in data.items())
    if isinstance(data, list):
        return 1 + sum(map(json_size, data))
    if isinstance(data, str | bytes):
        return 1 + len(data) / _CHARACTERS_PER_VALUE
    # An integer beyond 64 bits is slow to write in decimal.
    return 1 + (data.bit_length() // 64 if isinstance(data, int) else 0)
