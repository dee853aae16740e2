"""Resolves and classifies type hints, and reads pydantic's `Field`, without importing pydantic."""

import dataclasses
import inspect
import sys
import types
import typing
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Collection,
    Generator,
    Iterable,
    Iterator,
    Mapping,
)
from functools import partial
from inspect import Parameter
from typing import TYPE_CHECKING, Annotated, Any, Union

_GENERATORS = (Iterable, Iterator, Generator, AsyncIterable, AsyncIterator, AsyncGenerator)
if TYPE_CHECKING:
    from pydantic.fields import FieldInfo


def resolve(hint: Any, function: Any) -> Any:
    """Evaluate a hint that was written as text."""
    while isinstance(function, partial):
        function = function.func
    function = inspect.unwrap(function)
    module = sys.modules.get(getattr(function, "__module__", ""))
    scope = getattr(function, "__globals__", vars(module) if module else {})
    holder = types.SimpleNamespace(__annotations__={"hint": hint})
    try:
        return typing.get_type_hints(holder, scope, include_extras=True)["hint"]
    except NameError as error:
        raise TypeError(
            f"the type hint {hint!r} cannot be resolved ({error}): define or import that name at "
            "the top level of the function's module"
        ) from None


def members(hint: Any) -> tuple[Any, ...]:
    """The types that a hint allows, looking through unions and `Annotated`."""
    origin = typing.get_origin(hint)
    if origin is Annotated:
        return members(typing.get_args(hint)[0])
    if origin is Union or origin is types.UnionType:
        return tuple(member for option in typing.get_args(hint) for member in members(option))
    return (origin or hint,)


def is_map(hint: Any) -> bool:
    return any(
        isinstance(kind, type)
        and (
            issubclass(kind, Mapping)
            or dataclasses.is_dataclass(kind)
            or hasattr(kind, "model_fields")
        )
        for kind in members(hint)
    )


def is_table(hint: Any) -> bool:
    return is_map(hint) or any(
        isinstance(kind, type)
        and issubclass(kind, Collection)
        and not issubclass(kind, str | bytes)
        for kind in members(hint)
    )


def listed_items(hint: Any) -> Any:
    """Turn the hint of a generator into that of the list which a snippet gets from it."""
    if (typing.get_origin(hint) or hint) not in _GENERATORS:
        return hint
    return types.GenericAlias(list, typing.get_args(hint)[:1] or Any)


class _FromFactory:
    """Stands for a default that is made anew for each call."""

    def __repr__(self) -> str:
        return "..."


def field_of(parameter: Parameter) -> "FieldInfo | None":
    # A program that has used `Field` has imported pydantic, so there is no need to import it here.
    if not (fields := sys.modules.get("pydantic.fields")):
        return None
    hint = Any if parameter.annotation is parameter.empty else parameter.annotation
    notes = typing.get_args(hint)[1:] if typing.get_origin(hint) is Annotated else ()
    if not any(isinstance(each, fields.FieldInfo) for each in (*notes, parameter.default)):
        return None
    field_class: type[FieldInfo] = fields.FieldInfo
    if parameter.default is parameter.empty:
        return field_class.from_annotation(hint)
    return field_class.from_annotated_attribute(hint, parameter.default)


def as_plain_parameter(parameter: Parameter, field: "FieldInfo") -> Parameter:
    """Write the parameter as it would be without `Field`: with its bare type and its default."""
    default = _FromFactory() if field.default_factory else field.default
    return parameter.replace(
        annotation=field.annotation, default=parameter.empty if field.is_required() else default
    )


def constrained_hint(field: "FieldInfo") -> Any:
    """Return the field's type with its constraints and description, but no default or alias."""
    from pydantic import Field

    kept = ("description", "discriminator", "examples", "json_schema_extra")
    notes = {name: value for name in kept if (value := getattr(field, name)) is not None}
    return Annotated[field.annotation, *field.metadata, Field(**notes)]
