"""The shape of a result or of a contract's inputs, in whichever form it was written."""

import functools
import inspect
import json
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import anyio
from pydantic import PydanticUserError
from pydantic.warnings import ArbitraryTypeWarning

from orchestrator._records.errors import CancelCall, ConfigError
from orchestrator._records.reason import Reason
from sandbox.embedding import Mismatch, Validator, in_slices, to_plain

T = TypeVar("T")

INVALID_RESULT = "invalid_result"


class Schema(Validator):
    """A shape that was written as a type hint or a pydantic model."""

    def __init__(self, hint: Any) -> None:
        # Of the classes that pydantic does not know, only DataFrames and arrays have a JSON Schema.
        with warnings.catch_warnings():
            warnings.simplefilter("error", ArbitraryTypeWarning)  # the hint is not a type at all
            super().__init__(hint, arbitrary_types=True)
        self.json = self.json_schema()
        self.field_names = list(getattr(hint, "__pydantic_fields__", ()))
        """The names of a model's fields, without their aliases."""


class JsonSchema(Schema):
    """A shape that was written as a JSON Schema. It raises `ValueError` if that is not valid."""

    def __init__(self, schema: dict[str, Any]) -> None:
        # jsonschema is slow to import, and most programs use only type hints.
        from orchestrator._spec.validation.json_checker import JsonChecker, dialect_of

        self.json = schema
        self.field_names = []
        self.has_own_form = False
        self._checker = JsonChecker(schema, dialect_of(schema))

    def can_check_ahead(self, is_partly_unknown: bool) -> bool:
        return not (is_partly_unknown and self._has_conditions)

    @functools.cached_property
    def _has_conditions(self) -> bool:
        """Whether one part's value may decide what the schema demands of another part."""
        text = json.dumps(self.json)
        return '"if"' in text or '"unevaluated' in text

    def check(self, value: Any) -> Any:
        try:
            value = to_plain(value)
        except (TypeError, ValueError) as error:
            raise Mismatch([Mismatch.Problem((), str(error))]) from None
        return self._checker.check(value)


async def check_result(value: Any, returns: Schema | None, timeout: float | None) -> Any:
    """Return an agent's answer as its declared type, or cancel the call as `invalid_result`."""
    try:
        return await checked_within(timeout, returns.validate, value) if returns else value
    except Mismatch as mismatch:
        missing = [problem.path for problem in mismatch.problems if problem.missing]
        message = f"The result does not have the required shape: {mismatch}"
        raise CancelCall(Reason(INVALID_RESULT, message, missing=missing, content=value)) from None


async def checked_within(timeout: float | None, check: Callable[..., T], *args: Any) -> T:
    """Run a check that no snippet's deadline covers. A recursive type can make it take years."""
    with anyio.move_on_after(timeout):
        return await in_slices(check, *args)
    raise Mismatch([Mismatch.Problem((), f"checking it took longer than {timeout:g} s")])


def schema_of(form: Any, where: str) -> Schema:
    """Read a shape in any of its forms. `where` names the setting, for the error's message."""
    if hasattr(form, "to_json_schema"):
        needs_instance = bool(inspect.signature(form.to_json_schema).parameters.get("self"))
        form = (form() if needs_instance else form).to_json_schema()
    try:
        if isinstance(form, Mapping):
            return _json_schema(json.dumps(dict(form)))
        return _hint_schema(form)
    except (ArbitraryTypeWarning, PydanticUserError, TypeError, ValueError) as error:
        raise ConfigError(
            f"{where} must be a type hint, a pydantic model, a JSON Schema or a class with "
            f"to_json_schema(). {form!r} is none of those: {str(error).splitlines()[0]}"
        ) from None


@functools.lru_cache
def _json_schema(text: str) -> Schema:
    return JsonSchema(json.loads(text))


_class_schema = functools.lru_cache(Schema)


def _hint_schema(hint: Any) -> Schema:
    # Only classes are cached. Other hints may not be hashable, and equal ones may validate
    # differently, as `int | str` and `str | int` do.
    return _class_schema(hint) if isinstance(hint, type) else Schema(hint)
