"""`unevaluatedProperties` and `unevaluatedItems` of draft 2020-12, as keywords for jsonschema.

Its own take quadratic time, and match the data's keys with `re`, which can take exponential time.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from jsonschema import ValidationError

from orchestrator._spec.validation.json_schemas import Json
from sandbox.embedding import matches, pause


def unevaluated_properties(
    validator: Any, allowed: Any, data: Any, schema: Json
) -> Iterator[ValidationError]:
    if not isinstance(data, dict):
        return
    evaluated = set[Any]()
    for _, part in _applied(validator, data, schema):
        if "additionalProperties" in part or _has_its_own("unevaluatedProperties", part, schema):
            return
        evaluated.update(part.get("properties", ()))
        for pattern in part.get("patternProperties", ()):
            evaluated.update(key for key in data if isinstance(key, str) and matches(pattern, key))
    yield from _check_others(validator, allowed, data, (k for k in data if k not in evaluated))


def unevaluated_items(
    validator: Any, allowed: Any, data: Any, schema: Json
) -> Iterator[ValidationError]:
    if not isinstance(data, list):
        return
    evaluated = set[int]()
    for own, part in _applied(validator, data, schema):
        if "items" in part or _has_its_own("unevaluatedItems", part, schema):
            return
        evaluated.update(range(len(part.get("prefixItems", ()))))
        if "contains" in part:
            evaluated.update(n for n, item in enumerate(data) if _fits(own, item, part["contains"]))
    others = (n for n, _ in enumerate(data) if n not in evaluated)
    yield from _check_others(validator, allowed, data, others)


def _has_its_own(keyword: str, part: Json, outermost: Json) -> bool:
    return keyword in part and part is not outermost


def _check_others(
    validator: Any, allowed: Any, data: Any, keys: Iterable[Any]
) -> Iterator[ValidationError]:
    for key in keys:
        if allowed is False:
            yield ValidationError("Unevaluated properties or items are not allowed", path=[key])
        else:
            yield from validator.descend(data[key], allowed, key)


def _applied(validator: Any, data: Any, schema: Json) -> Iterator[tuple[Any, Json]]:
    """Yield a schema and each one in it that applies to the same data, with its validator."""
    waiting, seen = [(validator, schema)], set[int]()
    for own, part in waiting:
        pause()
        if not isinstance(part, dict) or id(part) in seen:
            continue
        seen.add(id(part))
        yield own, part
        for reference in filter(None, map(part.get, ("$ref", "$dynamicRef"))):
            waiting.append(followed(own, reference))
        branches = (each for key in ("allOf", "anyOf", "oneOf") for each in part.get(key, ()))
        inside = [each for each in branches if _fits(own, data, each)]
        if isinstance(data, dict):
            dependent = part.get("dependentSchemas", {})
            inside += [dependent[key] for key in dependent if key in data]
        if "if" in part:
            inside += map(part.get, ("if", "then") if _fits(own, data, part["if"]) else ("else",))
        waiting += [(own, each) for each in inside]


def followed(validator: Any, reference: str) -> tuple[Any, Json]:
    """Return the validator and the schema behind a reference.

    jsonschema has no public way to do this. It is this package's only use of its private names.
    """
    found = validator._resolver.lookup(reference)
    return validator.evolve(_resolver=found.resolver), found.contents


def _fits(validator: Any, data: Any, schema: Any) -> bool:
    return next(validator.descend(data, schema), None) is None
