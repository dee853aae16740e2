"""Checks untrusted data against a JSON Schema, with jsonschema, without stalling the event loop.

jsonschema is given a copy of the data whose lists and maps pause whenever they are read, so that
all its loops run in slices. The few keywords whose own work is not linear are replaced.
"""

import functools
import json
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import jsonschema
from jsonschema import ValidationError
from referencing import Registry

from orchestrator._records.text import as_json
from orchestrator._spec.validation.json_schemas import Json, rewrite
from orchestrator._spec.validation.json_unevaluated import unevaluated_items, unevaluated_properties
from sandbox.embedding import Mismatch, Repairs, matches, pause

_Keyword: TypeAlias = Callable[[Any, Any, Any, Json], Iterator[ValidationError]]

_ERRORS_KEPT = 10
_SHOWN_LENGTH = 100
_FRAMES_PER_KEYWORD = 20


class Uncheckable(Mismatch):
    """jsonschema raised an error of its own, so it is not known whether the data fits."""


class JsonChecker:
    """Takes a schema that is valid in `dialect`, which is jsonschema's class for a draft."""

    def __init__(self, schema: Json, dialect: Any = jsonschema.Draft202012Validator) -> None:
        # At a `$schema`, jsonschema would change to its own class for that draft.
        schema = rewrite(schema, lambda part: {k: v for k, v in part.items() if k != "$schema"})
        # With a registry of its own, a remote $ref is never fetched.
        self._validator = _bounded_dialect(dialect)(schema, registry=Registry())

    def check(self, data: Any) -> Any:
        """Return plain data, repaired if it needs that, or raise `Mismatch`."""
        repairs = Repairs()
        while True:
            copy = _pausing_copy(data)
            token = _attempt.set(attempt := _Pass(repairs))
            try:
                errors = list(self._validator.iter_errors(copy))
            finally:
                _attempt.reset(token)
            if not errors:
                return data
            if not attempt.proposed:
                raise Mismatch([*dict.fromkeys(p for error in errors for p in _problems(error))])
            data = _repaired(copy, attempt.proposed)


@dataclass
class _Pass:
    repairs: Repairs
    proposed: dict[int, Any] = field(default_factory=dict)
    """Maps the id of each part that could be repaired to what should take its place."""


_attempt: ContextVar[_Pass] = ContextVar("attempt")


def dialect_of(schema: Json) -> Any:
    """Find the draft in which a schema is valid, or raise `ValueError`.

    Many are written in draft 7 and do not say so.
    """
    if not isinstance(schema.get("$schema", ""), str):
        raise ValueError("$schema must be text")
    problems = []
    for default in (jsonschema.Draft202012Validator, jsonschema.Draft7Validator):
        dialect = jsonschema.validators.validator_for(schema, default=default)
        try:
            dialect.check_schema(_pausing_copy(schema))
        except jsonschema.SchemaError as error:
            problems.append(error.message)
        except OverflowError as error:
            raise ValueError(f"a pattern cannot be compiled: {error}") from None
        except RecursionError:
            raise ValueError("the schema is nested too deeply") from None
        else:
            return dialect
    raise ValueError(problems[0])


def _problems(error: ValidationError) -> list[Mismatch.Problem]:
    pause()
    path = tuple(error.absolute_path)
    if error.validator != "required" or not isinstance(error.validator_value, list):
        is_extra = error.validator == "additionalProperties"
        return [Mismatch.Problem(path, error.message[-300:], unexpected=is_extra)]
    record: Any = error.instance
    missing = [name for name in error.validator_value if name not in record]
    return [Mismatch.Problem((*path, name), "Field required", missing=True) for name in missing]


class _Brief:
    """jsonschema puts the whole value in each error's message, even in a branch that it drops."""

    def __repr__(self) -> str:
        return as_json(self, _SHOWN_LENGTH)


class _Text(_Brief, str):
    pass


class _Bytes(_Brief, bytes):
    pass


class _List(_Brief, list[Any]):
    def __getitem__(self, index: Any) -> Any:
        pause()
        found = super().__getitem__(index)
        return _List(found) if isinstance(index, slice) else found

    def __iter__(self) -> Iterator[Any]:
        return _pausing(super().__iter__())


class _Map(_Brief, dict[Any, Any]):
    def __getitem__(self, key: Any) -> Any:
        pause()
        return super().__getitem__(key)

    def __iter__(self) -> Iterator[Any]:
        return _pausing(super().__iter__())


def _pausing(items: Iterator[Any]) -> Iterator[Any]:
    for item in items:
        pause()
        yield item


def _pausing_copy(data: Any) -> Any:
    pause()
    if isinstance(data, dict):
        return _Map((key, _pausing_copy(item)) for key, item in data.items())
    if isinstance(data, list):
        return _List(map(_pausing_copy, data))
    if isinstance(data, bytes):
        return _Bytes(data)
    # Text that may be repaired needs an id of its own, as each list has.
    if isinstance(data, str) and (len(data) > _SHOWN_LENGTH or data.lstrip()[:1] in ("[", "{")):
        return _Text(data)
    return data


def _repaired(copy: Any, proposed: dict[int, Any]) -> Any:
    """Turn a pausing copy back into plain data, with the proposed repairs made."""
    if id(copy) in proposed:
        return proposed[id(copy)]
    if isinstance(copy, dict):
        return {key: _repaired(copy[key], proposed) for key in copy}
    if isinstance(copy, list):
        return [_repaired(item, proposed) for item in copy]
    return copy[:] if isinstance(copy, _Text | _Bytes) else copy


@functools.cache
def _bounded_dialect(dialect: Any) -> Any:
    keywords = dialect.VALIDATORS | {
        "type": _proposing_repairs(dialect.VALIDATORS["type"]),
        "uniqueItems": _unique_items,
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
    }
    if dialect is jsonschema.Draft202012Validator:
        keywords["unevaluatedProperties"] = unevaluated_properties
        keywords["unevaluatedItems"] = unevaluated_items
    bounded = {name: _with_few_errors(keyword) for name, keyword in keywords.items()}
    return jsonschema.validators.extend(dialect, bounded)  # type: ignore[no-untyped-call]


def _with_few_errors(keyword: _Keyword) -> _Keyword:
    def check(validator: Any, setting: Any, data: Any, schema: Json) -> Iterator[ValidationError]:
        pause()  # references can multiply the work on a single number
        proposed = _attempt.get().proposed
        proposed_before, errors = len(proposed), list[ValidationError]()
        try:
            _need_stack(_FRAMES_PER_KEYWORD)
            for error in keyword(validator, setting, data, schema) or ():
                if len(errors) < _ERRORS_KEPT:
                    # Both hold the errors of branches, which multiply with the depth.
                    error.context, error.args = [], ()
                    errors.append(error)
                elif len(proposed) == proposed_before:
                    break  # otherwise it continues, so that one pass finds all the repairs
        except Exception as error:
            raise _uncheckable(data, error) from None
        while not errors and len(proposed) > proposed_before:
            proposed.popitem()  # it was for a branch that turned out not to be needed
        return iter(errors)

    return check


def _need_stack(frames: int) -> None:
    """Raise `RecursionError` early. jsonschema's maps are in Rust, and would panic at one."""
    if frames:
        _need_stack(frames - 1)


def _uncheckable(data: Any, error: Exception) -> Mismatch:
    """Describe data on which jsonschema raised, such as NaN under `multipleOf`.

    This ends the whole check, because an ordinary error would satisfy a `not` around it.
    """
    if isinstance(error, Mismatch):
        return error
    shown = as_json(data, _SHOWN_LENGTH)
    return Uncheckable([Mismatch.Problem((), f"{shown} cannot be checked: {error}")])


def _proposing_repairs(check_type: _Keyword) -> _Keyword:
    def check(validator: Any, types: Any, data: Any, schema: Json) -> Iterator[ValidationError]:
        attempt = _attempt.get()
        for error in check_type(validator, types, data, schema):
            for name, wanted in (("object", dict), ("array", list), ("string", str)):
                if (
                    name in types
                    and (new := attempt.repairs.as_container(data, wanted)) is not data
                ):
                    attempt.proposed[id(data)] = new
            yield error

    return check


def _unique_items(_: Any, wanted: bool, data: Any, schema: Json) -> Iterator[ValidationError]:
    seen: set[Hashable] = set()
    for item in data if wanted and isinstance(data, list) else ():
        if (key := _identity(item)) in seen:
            yield ValidationError(f"{data!r} has non-unique elements")
            return
        seen.add(key)


def _identity(data: Any) -> Hashable:
    """Return a key that is equal for equal JSON values. It holds no number, whose hash is known."""
    if isinstance(data, dict):
        return frozenset((_identity(key), _identity(data[key])) for key in data)
    if isinstance(data, list):
        return tuple(map(_identity, data))
    if isinstance(data, str | bytes):
        return f"{isinstance(data, str)}", data
    is_whole = type(data) is int or (type(data) is float and data.is_integer())
    return hex(int(data)) if is_whole else json.dumps(data)


def _pattern(_: Any, pattern: str, data: Any, schema: Json) -> Iterator[ValidationError]:
    if isinstance(data, str) and not matches(pattern, data[:]):
        yield ValidationError(f"{data!r} does not match {pattern!r}")


def _pattern_properties(
    validator: Any, patterns: Json, data: Any, schema: Json
) -> Iterator[ValidationError]:
    for key in data if isinstance(data, dict) else ():
        for pattern in filter(functools.partial(_names, key), patterns):
            yield from validator.descend(data[key], patterns[pattern], key, pattern)


def _additional_properties(
    validator: Any, allowed: Any, data: Any, schema: Json
) -> Iterator[ValidationError]:
    declared, patterns = schema.get("properties", ()), schema.get("patternProperties", ())
    for key in data if isinstance(data, dict) else ():
        if key in declared or any(_names(key, pattern) for pattern in patterns):
            continue
        if allowed is False:
            shown = repr(_pausing_copy(key))
            yield ValidationError(f"Additional properties are not allowed ({shown} was unexpected)")
        else:
            yield from validator.descend(data[key], allowed, key)


def _names(key: Any, pattern: str) -> bool:
    if not isinstance(key, str):
        raise TypeError(f"the key {as_json(key, _SHOWN_LENGTH)} is not text")
    return matches(pattern, key)
