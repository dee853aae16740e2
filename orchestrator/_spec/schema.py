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


class _JsonSchema(Schema):
    def __init__(self, text: str) -> None:
        # jsonschema is slow to import, and most programs use only type hints.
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

    def check(self, value: Any) -> Any:
        try:
            value = to_plain(value)
        except (TypeError, ValueError) as error:
            raise Mismatch([Mismatch.Problem((), str(error))]) from None
        if errors := list(self._validator.iter_errors(value)):
            problems = dict.fromkeys(problem for error in errors for problem in _problems(error))
            raise Mismatch(list(problems), list(_expected_maps(errors)))
        return value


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


def _expected_maps(errors: list[Any]) -> Iterator[Any]:
    for error in errors:
        if error.validator == "type" and error.instance == [] and "object" in error.validator_value:
            yield error.absolute_path
        yield from _expected_maps(error.context)


def _problems(error: Any) -> list[Mismatch.Problem]:
    path = tuple(error.absolute_path)
    if error.validator != "required":
        return [Mismatch.Problem(path, error.message[-300:])]
    missing = [name for name in error.validator_value if name not in error.instance]
    return [Mismatch.Problem((*path, name), "Field required", missing=True) for name in missing]


_json_schema = functools.lru_cache(_JsonSchema)
_class_schema = functools.lru_cache(Schema)


def _hint_schema(hint: Any) -> Schema:
    # Only classes are cached. Other hints may not be hashable, and equal ones may validate
    # differently, as `int | str` and `str | int` do.
    return _class_schema(hint) if isinstance(hint, type) else Schema(hint)
