"""Tells whether a result can only be a choice among values that its schema lists."""

from typing import Any

from sandbox.embedding import to_plain

_MAX_DEPTH = 20
"""A schema that refers to itself reaches this."""


def choices_in(schema: dict[str, Any]) -> list[Any] | None:
    """List the values and the keys that a result can have, or give `None` if it is free."""
    found: list[Any] = [None, True, False]

    def is_closed(part: Any, depth: int) -> bool:
        if not isinstance(part, dict) or depth > _MAX_DEPTH:
            return False
        if "enum" in part or "const" in part:
            found.extend(part["enum"] if "enum" in part else [part["const"]])
            return True
        if reference := part.get("$ref"):
            folder, _, name = reference.removeprefix("#/").partition("/")
            return is_closed(schema.get(folder, {}).get(name), depth + 1)
        if options := part.get("anyOf") or part.get("oneOf"):
            return all(is_closed(option, depth + 1) for option in options)
        if part.get("type") == "object" and (fields := part.get("properties")):
            found.extend(fields)
            is_open = part.get("additionalProperties") or part.get("patternProperties")
            return not is_open and all(is_closed(each, depth + 1) for each in fields.values())
        types = part.get("type")
        return set(types if isinstance(types, list) else [types]) <= {"boolean", "null"}

    return found if is_closed(schema, 0) else None


def is_among(value: Any, choices: list[Any]) -> bool:
    """Say whether a result is made of these choices alone."""
    try:
        # A map is not copied whole, because the keys that it should not have may be of any size.
        if isinstance(value, dict):
            return all(key in choices and is_among(item, choices) for key, item in value.items())
        plain = to_plain(value)
    except (TypeError, ValueError):
        return False
    return is_among(plain, choices) if isinstance(plain, dict) else plain in choices
