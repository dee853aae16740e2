"""One pydantic schema for each type: it says what is accepted, what is sent, and what is shown."""

import functools
import json
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any, Literal, TypeAlias

from sandbox._host.mismatch import REMOVE, Mismatch, Repair, repaired
from sandbox._host.type_traits import TypeTraits, traits_of

Mode: TypeAlias = Literal["validation", "serialization"]

# What was wanted, by the type of pydantic's error.
_CONTAINERS: dict[str, type] = {
    **dict.fromkeys(("dict_type", "mapping_type", "model_type", "model_attributes_type"), dict),
    **dict.fromkeys(("dataclass_type", "default_dict_type", "ordered_dict_type"), dict),
    **dict.fromkeys(("list_type", "tuple_type", "named_tuple_type", "sequence_str"), list),
    **dict.fromkeys(("set_type", "frozen_set_type", "deque_type"), list),
}
_MASK = "**********"


class Validator:
    """Checks plain data against a type hint, and turns that type's values back into data.

    To check against another kind of schema, subclass it and override `check` and `serialize`.

    Args:
        hint: The type that values must fit.
        arbitrary_types: Whether the hint may name a class that pydantic does not know. No plain
            data fits such a class, but a parameter of that type can still have a default.
    """

    def __init__(self, hint: Any, *, arbitrary_types: bool = False) -> None:
        # A sandbox that has no typed function starts sooner if pydantic is not imported.
        from pydantic import ConfigDict, PydanticUserError, TypeAdapter

        self._adapter: TypeAdapter[Any]
        config = ConfigDict(arbitrary_types_allowed=True) if arbitrary_types else None
        try:
            self._adapter = TypeAdapter(hint, config=config)
        except PydanticUserError as error:
            if error.code != "type-adapter-config-unused":
                raise
            self._adapter = TypeAdapter(hint)  # a model or dataclass brings its own configuration

    @functools.cached_property
    def _traits(self) -> TypeTraits:
        return traits_of(self._adapter.core_schema)

    def json_schema(self, mode: Mode = "validation") -> dict[str, Any]:
        """Describe the type as a JSON Schema.

        Args:
            mode: `"validation"` describes what it accepts, and `"serialization"` what it gives.
        """
        generator = _schema_generator(self._traits.custom_json)
        return self._adapter.json_schema(
            mode=mode, by_alias=self._traits.by_alias, schema_generator=generator
        )

    def validate(self, value: Any, name: str = "") -> Any:
        """Return a value as its declared type.

        An empty list is accepted for an empty map, because Lua writes both as `{}`. JSON text is
        accepted for a list or a map, where text itself is not valid.

        Args:
            value: Plain data. It may be changed in place.
            name: What the path of each problem starts with.

        Raises:
            Mismatch: The value does not fit.
        """
        while True:
            try:
                return self.check(value)
            except Mismatch as mismatch:
                value, changed = repaired(value, mismatch.repairs)
                if not changed:
                    named = [p._replace(location=(name, *p.location)) for p in mismatch.problems]
                    raise Mismatch(named) from mismatch.__cause__

    def check(self, value: Any) -> Any:
        """Return `value` as its declared type, or raise `Mismatch`. It repairs nothing itself."""
        from pydantic import ValidationError

        try:
            if self._traits.has_secret and _holds_mask(value):
                raise ValueError(f"{_MASK} stands for a secret that was withheld, and is not one")
            return self._validate(value)
        except ValidationError as error:
            errors = error.errors(include_url=False, include_context=False)
            problems = [
                Mismatch.Problem(e["loc"], e["msg"], e["type"] == "missing") for e in errors
            ]
            raise Mismatch(problems, map(self._repair_for, errors)) from error
        except Exception as error:  # pydantic passes on whatever else a validator raises
            raise Mismatch([Mismatch.Problem((), f"{type(error).__name__}: {error}")]) from error

    def serialize(self, value: Any) -> Any:
        """Apply the serializers and the field names of this type to `value`, ahead of `to_plain`.

        Most types add nothing to what `to_plain` can tell from the value, and return it as it is.
        """
        traits = self._traits
        if traits.has_serializer or traits.custom_json or traits.has_alias:
            return self.dump(value)
        return value

    def dump(self, value: Any, *, as_json: bool = False) -> Any:
        """Have pydantic serialize `value`, which must be of this type.

        Bytes and integer keys stay as they are, unless `as_json` is set or the type has chosen a
        JSON form of its own.
        """
        mode: Any = "json" if as_json or self._traits.custom_json else "python"
        return self._adapter.dump_python(
            value,
            mode=mode,
            by_alias=self._traits.by_alias,
            polymorphic_serialization=True,  # an instance of a subclass keeps its own fields
            warnings=False,
        )

    def _validate(self, value: Any) -> Any:
        from pydantic import ValidationError

        traits = self._traits
        names: dict[str, Any] = {
            "by_alias": traits.by_alias or not traits.names_collide,
            "by_name": not (traits.by_alias and traits.names_collide),
        }
        try:
            return self._adapter.validate_python(value, **names)
        except ValidationError:
            # A strict type takes an enum or a date as text only when that comes as JSON.
            if not traits.is_strict or (text := _as_json(value)) is None:
                raise
        from_json = self._adapter.validate_json(text, **names)
        if json.loads(text) == value:
            return from_json
        # JSON has shown that the value fits, but has changed its bytes or its integer keys.
        return self._adapter.validate_python(value, strict=False, **names)

    def _repair_for(self, error: Mapping[str, Any]) -> Repair | None:
        kind, location, found = error["type"], error["loc"], error["input"]
        if kind in _CONTAINERS:
            return Mismatch.repair_for_container(location, found, _CONTAINERS[kind])
        if kind == "string_unicode" and isinstance(found, str):  # it holds a lone surrogate
            valid = found.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            return Repair(location, found, valid) if valid != found else None
        # The rest undo what serializing did, so that a value that was sent can be passed back.
        is_extra = kind in ("extra_forbidden", "unexpected_keyword_argument")
        if is_extra and location[-1] in self._traits.computed_fields:
            return Repair(location, found, REMOVE)
        if kind == "json_type" and (text := _as_json(found)):
            return Repair(location, found, text)
        if kind == "time_delta_type" and type(found) in (int, float):
            with suppress(OverflowError, ValueError):
                return Repair(location, found, json.loads(_as_json(timedelta(0, found)) or ""))
        return None


def object_schema(validators: Mapping[str, Validator]) -> dict[str, Any]:
    """Describe an object that has one property for each validator, with shared definitions."""
    from pydantic import TypeAdapter

    traits = [validator._traits for validator in validators.values()]
    schemas, definitions = TypeAdapter.json_schemas(
        [(name, "validation", validator._adapter) for name, validator in validators.items()],
        by_alias=all(each.by_alias for each in traits),
        schema_generator=_schema_generator(any(each.custom_json for each in traits)),
    )
    properties = {name: schemas[name, "validation"] for name in validators}
    return {**definitions, "properties": properties, "type": "object"}


@functools.cache
def _schema_generator(custom_json: bool) -> Any:
    from pydantic.json_schema import GenerateJsonSchema

    class DurationsInSeconds(GenerateJsonSchema):
        def timedelta_schema(self, schema: Any) -> dict[str, Any]:
            return {"type": "number", "format": "seconds"}

    return GenerateJsonSchema if custom_json else DurationsInSeconds


def _as_json(value: Any) -> str | None:
    from pydantic_core import to_json

    try:
        return to_json(value, bytes_mode="base64").decode()
    except ValueError:
        return None


def _holds_mask(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_mask, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and value == _MASK
