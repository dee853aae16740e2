"""The shape of a result or of a contract's inputs, in whichever form it was written."""

import functools
import inspect
import json
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import PydanticUserError

from orchestrator._records.errors import CancelCall, ConfigError
from orchestrator._records.reason import Reason
from sandbox.embedding import Mismatch, Validator, to_plain

INVALID_RESULT = "invalid_result"


class Schema(Validator):
    """A shape that was written as a type hint or a pydantic model."""

    def __init__(self, hint: Any) -> None:
        super().__init__(hint)
        self.json = self.json_schema()
        self.field_names = list(getattr(hint, "__pydantic_fields__", ()))
        """The names of a model's fields, without their aliases."""


class JsonSchema(Schema):
    """A shape that was written as a JSON Schema. It raises `ValueError` if that is not valid."""

    def __init__(self, schema: dict[str, Any]) -> None:
        # jsonschema is slow to import, and most programs use only type hints.
        from referencing import Registry

        self.json = schema
        self.field_names = []
        # With a registry of its own, a remote $ref is never fetched.
        self._validator = _dialect_of(schema)(schema, registry=Registry())

    def check(self, value: Any) -> Any:
        try:
            value = to_plain(value)
        except (TypeError, ValueError) as error:
            raise Mismatch([Mismatch.Problem((), str(error))]) from None
        if errors := list(self._validator.iter_errors(value)):
            problems = dict.fromkeys(problem for error in errors for problem in _problems(error))
            raise Mismatch(list(problems), _repairs(errors))
        return value

    def serialize(self, value: Any) -> Any:
        return value


def _dialect_of(schema: dict[str, Any]) -> Any:
    """Find the draft in which a schema is valid. Many are written in draft 7 and do not say so."""
    import jsonschema

    problems = []
    for default in (jsonschema.Draft202012Validator, jsonschema.Draft7Validator):
        dialect = jsonschema.validators.validator_for(schema, default=default)
        try:
            dialect.check_schema(schema)
        except jsonschema.SchemaError as error:
            problems.append(error.message)
        else:
            return dialect
    raise ValueError(problems[0])


def check_result(value: Any, returns: Schema | None) -> Any:
    """Return an agent's answer as its declared type, or cancel the call as `invalid_result`."""
    try:
        return returns.validate(value) if returns else value
    except Mismatch as mismatch:
        missing = [problem.path for problem in mismatch.problems if problem.missing]
        message = f"The result does not have the required shape: {mismatch}"
        raise CancelCall(Reason(INVALID_RESULT, message, missing=missing, content=value)) from None


def schema_of(form: Any, where: str) -> Schema:
    """Read a shape in any of its forms. `where` names the setting, for the error's message."""
    if hasattr(form, "to_json_schema"):
        needs_instance = bool(inspect.signature(form.to_json_schema).parameters.get("self"))
        form = (form() if needs_instance else form).to_json_schema()
    try:
        if isinstance(form, Mapping):
            return _json_schema(json.dumps(dict(form)))
        return _hint_schema(form)
    except (PydanticUserError, TypeError, ValueError) as error:
        raise ConfigError(
            f"{where} must be a type hint, a pydantic model, a JSON Schema or a class with "
            f"to_json_schema(). {form!r} is none of those: {str(error).splitlines()[0]}"
        ) from None


def _repairs(errors: list[Any]) -> Iterator[Any]:
    for error in errors:
        for name, wanted in (("object", dict), ("array", list)):
            if error.validator == "type" and name in error.validator_value:
                yield Mismatch.repair_for_container(error.absolute_path, error.instance, wanted)
        yield from _repairs(error.context)


def _problems(error: Any) -> list[Mismatch.Problem]:
    path = tuple(error.absolute_path)
    if error.validator != "required":
        return [Mismatch.Problem(path, error.message[-300:])]
    missing = [name for name in error.validator_value if name not in error.instance]
    return [Mismatch.Problem((*path, name), "Field required", missing=True) for name in missing]


@functools.lru_cache
def _json_schema(text: str) -> Schema:
    return JsonSchema(json.loads(text))


_class_schema = functools.lru_cache(Schema)


def _hint_schema(hint: Any) -> Schema:
    # Only classes are cached. Other hints may not be hashable, and equal ones may validate
    # differently, as `int | str` and `str | int` do.
    return _class_schema(hint) if isinstance(hint, type) else Schema(hint)
