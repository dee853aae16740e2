"""Resolves and classifies type hints without importing pydantic."""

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
from typing import Annotated, Any, Union

_GENERATORS = (Iterable, Iterator, Generator, AsyncIterable, AsyncIterator, AsyncGenerator)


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
