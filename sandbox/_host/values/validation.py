"""One pydantic schema for each type: it says what is accepted, what is sent, and what is shown."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

from sandbox._host.base.errors import Mismatch
from sandbox._host.values.literals import check_known_parts, has_unknown
from sandbox._host.values.plain import Serializer, is_small
from sandbox._host.values.repairs import JSON_SCHEMAS, dataframe_class
from sandbox._wire.messages import UNKNOWN
from sandbox._wire.pacing import pause
from sandbox._wire.text import sendable

Mode: TypeAlias = Literal["validation", "serialization"]

_MESSAGE_LENGTH = 1000


class Validator:
    """Checks plain data against a type hint, and turns that type's values back into data.

    To check against another kind of schema, subclass it and override `check` and `has_own_form`.
    Call its methods through `in_slices`, so that a large value does not stall the event loop.

    Args:
        hint: The type that values must fit.
        arbitrary_types: Whether the hint may name a class that pydantic does not know. No plain
            data fits such a class, but a parameter of that type can still have a default.
    """

    def __init__(self, hint: Any, *, arbitrary_types: bool = False) -> None:
        self._type = Serializer(hint, arbitrary_types=arbitrary_types)
        self._validators: dict[tuple[bool, bool], Callable[[Any], Any]] = {}

    def json_schema(self, mode: Mode = "validation") -> dict[str, Any]:
        """Describe the type as a JSON Schema.

        Args:
            mode: `"validation"` describes what it accepts, and `"serialization"` what it gives.
        """
        generator = _schema_generator(self._type.traits.custom_json)
        return self._type.adapter.json_schema(
            mode=mode, by_alias=self._type.traits.by_alias, schema_generator=generator
        )

    def validate(self, value: Any, name: str = "") -> Any:
        """Return a value as its declared type.

        An empty list is accepted for an empty map, because Lua writes both as `{}`. JSON text is
        accepted for a list or a map, where text itself is not valid. Text that Lua has cut inside a
        character is accepted for text, with U+FFFD at the cut.

        Args:
            value: Plain data.
            name: What the path of each problem starts with.

        Raises:
            Mismatch: The value does not fit.
        """
        pause()
        try:
            return self.check(value)
        except Mismatch as mismatch:
            problems = mismatch.problems
        raise Mismatch([each._replace(location=(name, *each.location)) for each in problems])

    def validate_ahead(self, value: Any, name: str = "") -> None:
        """Do what `validate` does to a value of a `WrittenCall`, as far as its verdict is sure.

        A type that has validators of its own is not checked. They may have effects, or depend on
        what the snippet does before the call.

        Args:
            value: Plain data, in which `UNKNOWN` may stand for any part.
            name: What the path of each problem starts with.

        Raises:
            Mismatch: The value cannot fit.
        """
        if value != UNKNOWN and self.can_check_ahead(has_unknown(value)):
            check_known_parts(self.check, value, name)

    def can_check_ahead(self, is_partly_unknown: bool) -> bool:
        """Say whether `check` has no effects, and finds only problems that a later call would have.

        Args:
            is_partly_unknown: Whether the value has unknown parts, which may choose a branch.
        """
        traits = self._type.traits
        return not (traits.runs_code or (is_partly_unknown and traits.has_union))

    def check(self, value: Any) -> Any:
        """Do the work of `validate`, without naming the problems."""
        for repairs_text in (False, True):  # looking at each text is slow, so it is a second try
            try:
                return self._validator_for(value, repairs_text)(value)
            except Exception as error:
                errors = _errors_in(error)
            if any(error["type"] == "string_unicode" for error in errors):
                value = _without_surrogates(value)
            elif not any(isinstance(error["input"], bytes) for error in errors):
                break
        raise Mismatch([*map(_as_problem, errors)])

    @functools.cached_property
    def has_own_form(self) -> bool:
        """Whether the type has serializers or aliases, which `to_plain` may not know about."""
        traits = self._type.traits
        return traits.has_serializer or traits.custom_json or traits.has_alias

    def serialize(self, value: Any) -> Any:
        """Apply the serializers and the aliases of this type to `value`, ahead of `to_plain`."""
        return self.dump(value) if self.has_own_form else value

    def dump(self, value: Any, *, as_json: bool = False) -> Any:
        """Have pydantic serialize `value`, which must be of this type.

        Bytes and integer keys stay as they are, unless `as_json` is set or the type has chosen a
        JSON form of its own.
        """
        return self._type.dump(value, as_json=as_json)

    def _validator_for(self, value: Any, has_cut_text: bool) -> Callable[[Any], Any]:
        if (key := (not is_small(value), has_cut_text)) not in self._validators:
            from sandbox._host.values.plain_validator import plain_validator

            self._validators[key] = plain_validator(self._type, *key)
        return self._validators[key]


def object_schema(validators: Mapping[str, Validator]) -> dict[str, Any]:
    """Describe an object that has one property for each validator, with shared definitions."""
    from pydantic import TypeAdapter

    traits = [validator._type.traits for validator in validators.values()]
    schemas, definitions = TypeAdapter.json_schemas(
        [(name, "validation", validator._type.adapter) for name, validator in validators.items()],
        by_alias=all(each.by_alias for each in traits),
        schema_generator=_schema_generator(any(each.custom_json for each in traits)),
    )
    properties = {name: schemas[name, "validation"] for name in validators}
    return {**definitions, "properties": properties, "type": "object"}


@functools.cache
def _schema_generator(custom_json: bool) -> Any:
    from pydantic.json_schema import GenerateJsonSchema

    class WithDataFrames(GenerateJsonSchema):
        def is_instance_schema(self, schema: Any) -> dict[str, Any]:
            if name := dataframe_class(schema["cls"]):
                return copy.deepcopy(JSON_SCHEMAS[name]) | {"title": name}
            return super().is_instance_schema(schema)

    class DurationsInSeconds(WithDataFrames):
        def timedelta_schema(self, schema: Any) -> dict[str, Any]:
            return {"type": "number", "format": "seconds"}

    return WithDataFrames if custom_json else DurationsInSeconds


def _errors_in(error: Exception) -> list[Any]:
    from pydantic_core import ValidationError

    if isinstance(error, ValidationError):
        return error.errors(include_url=False, include_context=False)
    # pydantic passes on whatever else a validator raises.
    raise Mismatch([Mismatch.Problem((), f"{type(error).__name__}: {error}")]) from error


def _as_problem(error: Any) -> Mismatch.Problem:
    kind, message = error["type"], error["msg"][:_MESSAGE_LENGTH]
    return Mismatch.Problem(error["loc"], message, kind == "missing", kind == "extra_forbidden")


def _without_surrogates(value: Any) -> Any:
    pause()
    if isinstance(value, dict):
        return {_without_surrogates(key): _without_surrogates(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_surrogates, value))
    return sendable(value) if isinstance(value, str) else value
