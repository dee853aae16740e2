"""The shape of a result or of a contract's inputs, in whichever form it was written."""

import functools
import inspect
import json
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

from pydantic import PydanticUserError, TypeAdapter

from orchestrator._definitions.errors import ConfigError
from sandbox._host.validation import (
    Mismatch,
    Problem,
    dotted,
    validate,
    with_empty_maps,
)
from sandbox._wire.values import plain


class Schema(Protocol):
    json: dict[str, Any]

    def validate(self, value: Any) -> Any:
        """Give the value as its declared type, or raise `Mismatch`."""


def schema_of(form: Any, where: str) -> Schema:
    if hasattr(form, "to_json_schema"):
        needs_instance = bool(inspect.signature(form.to_json_schema).parameters.get("self"))
        form = (form() if needs_instance else form).to_json_schema()
    try:
        if isinstance(form, Mapping):
            return _json_schema(json.dumps(dict(form)))
        return _hinted(form)
    except (PydanticUserError, TypeError, ValueError) as error:
        raise ConfigError(
            f"{where} must be a type hint, a pydantic model, a JSON Schema or a class with "
            f"to_json_schema(). {form!r} is none of those: {str(error).splitlines()[0]}"
        ) from None


class _Hinted:
    def __init__(self, hint: Any) -> None:
        self._adapter: TypeAdapter[Any] = TypeAdapter(hint)
        self.json = self._adapter.json_schema()

    def validate(self, value: Any) -> Any:
        return validate(self._adapter, value)


class _JsonSchema:
    def __init__(self, text: str) -> None:
        # Imported late: it is slow to load, and most programs use type hints.
        import jsonschema
        from referencing import Registry

        self.json = json.loads(text)
        kind = jsonschema.validators.validator_for(self.json)
        try:
            kind.check_schema(self.json)
        except jsonschema.SchemaError as error:
            raise ValueError(error.message) from None
        # With a registry of its own, a remote $ref is never fetched.
        self._validator = kind(self.json, registry=Registry())

    def validate(self, value: Any) -> Any:
        try:
            value = plain(value)
        except (TypeError, ValueError) as error:
            raise Mismatch([Problem("", str(error))]) from None
        while errors := list(self._validator.iter_errors(value)):
            value, changed = with_empty_maps(value, list(_wanted_a_map(errors)))
            if not changed:
                problems = [problem for error in errors for problem in _problems(error)]
                raise Mismatch(list(dict.fromkeys(problems)))
        return value


def _wanted_a_map(errors: list[Any]) -> Iterator[Any]:
    for error in errors:
        if error.validator == "type" and error.instance == [] and "object" in error.validator_value:
            yield error.absolute_path
        yield from _wanted_a_map(error.context)


def _problems(error: Any) -> list[Problem]:
    if error.validator != "required":
        return [Problem(dotted(*error.absolute_path), error.message[-300:])]
    missing = [name for name in error.validator_value if name not in error.instance]
    return [Problem(dotted(*error.absolute_path, name), "Field required", True) for name in missing]


_json_schema = functools.lru_cache(_JsonSchema)
_hinted_class = functools.lru_cache(_Hinted)


def _hinted(hint: Any) -> Schema:
    # Other hints may not be hashable, and equal ones may differ, as `int | str` and `str | int` do.
    return _hinted_class(hint) if isinstance(hint, type) else _Hinted(hint)
