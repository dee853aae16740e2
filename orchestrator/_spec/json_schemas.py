"""Reads JSON Schemas as people and servers really write them. No function here raises."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

Json: TypeAlias = dict[str, Any]

_MAX_MERGED = 64
_MAX_FORMS = 256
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
    from referencing.jsonschema import DRAFT7, DRAFT202012

    for draft in (DRAFT202012, DRAFT7):  # only the older one can look inside a list of `items`
        with suppress(Exception):  # a malformed schema makes the library fail in many ways
            resolver = Registry[Any]().resolver_with_root(draft.create_resource(root))
            return resolver.lookup(str(reference)).contents
    return None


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
            if len(parts) < _MAX_MERGED and not any(each is seen for seen in parts):
                parts.append(each)
    return {key: value for key, value in merged.items() if key not in ("$ref", "allOf")}


def merge(first: Json, second: Json) -> Json:
    """Combine the fields and the unions of two schemas. For other keywords, the first wins."""
    merged = second | first
    if "properties" in merged:
        properties = dict(properties_in(first))
        for name, added in properties_in(second).items():
            properties[name] = _both(properties[name], added) if name in properties else added
        merged["properties"] = properties
    if "required" in merged:
        merged["required"] = [*listed_in(first, "required"), *listed_in(second, "required")]
    if branches_in(first) and branches_in(second):
        other = {"anyOf": branches_in(second)}
        merged["anyOf"] = [{"allOf": [branch, other]} for branch in branches_in(first)]
    return merged


def _both(first: Any, second: Any) -> Json:
    """Join two declarations of one property, and keep what either says about the property."""
    declared = [each for each in (second, first) if isinstance(each, dict)]
    keys = ("description", "default")
    notes = {key: each[key] for each in declared for key in keys if key in each}
    return notes | {"allOf": [first, second]}


def branches_in(schema: Json) -> list[Any]:
    return listed_in(schema, "anyOf") or listed_in(schema, "oneOf")


def alternatives(flat: Json, root: Json) -> list[Any]:
    """List the branches of a flattened schema's `anyOf` or `oneOf`, each with the shared fields."""
    branches = branches_in(flat)
    keys = ("type", "properties", "required", "items")
    shared: Json = {key: flat[key] for key in keys if key in flat}
    return [merge(shared, flatten(each, root)) for each in branches] if shared else branches


def forms_of(schema: Any, root: Json | None = None) -> list[Json]:
    """List the flattened schemas that a value may fit, through unions at any depth."""
    root = schema if root is None else root
    forms, waiting = [], [schema]
    for _ in range(_MAX_FORMS):  # a union may contain itself
        if not waiting:
            break
        flat = flatten(waiting.pop(), root)
        if branches := alternatives(flat, root):
            waiting += reversed(branches)
        else:
            forms.append(flat)
    return forms


def all_properties(schema: Json) -> Json:
    """Return every property that an object can have, in any of its branches."""
    found = dict(properties_in(flatten(schema, schema)))
    for form in forms_of(schema):
        for name, each in properties_in(form).items():
            found.setdefault(name, each)
    return found


def types_of(schema: Any, root: Json) -> set[str]:
    """Find the JSON types that a schema or its branches name."""
    found = set[str]()
    for each in forms_of(schema, root):
        named = each.get("type", "object" if "properties" in each else None)
        found |= {str(kind) for kind in (named if isinstance(named, list) else [named]) if kind}
    return found


def properties_in(schema: Json) -> Json:
    found = schema.get("properties")
    return found if isinstance(found, dict) else {}


def listed_in(schema: Json, keyword: str) -> list[Any]:
    found = schema.get(keyword)
    return found if isinstance(found, list) else []


def rewrite(schema: Any, change: Callable[[Json], Json]) -> Any:
    """Copy a schema, with `change` applied to it and to each schema inside it.

    Keywords that hold data, such as `const` and `default`, are left alone.
    """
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
    names: dict[str, str] = {}
    waiting: list[tuple[str, Any]] = []

    def change(part: Json) -> Json:
        dropped = ("$defs", "definitions", "$id", "$anchor", "$schema")
        part = {key: value for key, value in part.items() if key not in dropped}
        reference = part.get("$ref")
        if not isinstance(reference, str) or (target := resolve(reference, schema)) is None:
            return part
        if reference not in names:
            name = "".join(filter(_fits_a_name, reference.rpartition("/")[2])) or "Root"
            names[reference] = name if name not in names.values() else f"{name}_{len(names)}"
            waiting.append((names[reference], target))
        return part | {"$ref": f"#/$defs/{names[reference]}"}

    body, definitions = rewrite(schema, change), {}
    for name, target in waiting:
        definitions[name] = rewrite(target, change)
    return body, definitions


def _fits_a_name(character: str) -> bool:
    return character.isascii() and (character.isalnum() or character in "_-")
