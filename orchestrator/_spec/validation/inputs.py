"""A contract's arguments: declared by its method's signature, or by a schema."""

import inspect
import types
from collections.abc import Callable
from inspect import Parameter
from typing import Any, Protocol

from pydantic import PydanticUserError

from orchestrator._records.errors import ConfigError
from orchestrator._spec.context import Context
from orchestrator._spec.validation.json_schemas import (
    Json,
    all_properties,
    flatten,
    listed_in,
    types_of,
)
from orchestrator._spec.validation.schema import Schema
from sandbox.embedding import HostFunction, Mismatch, is_keyword_table


class Inputs(Protocol):
    json: dict[str, Any]
    """The JSON Schema of an object that holds all the arguments."""
    schema: Schema | None
    """The contract's `schema=`, if it has one."""

    def bind(
        self, name: str, args: list[Any], kwargs: dict[str, Any], *, ahead: bool = False
    ) -> dict[str, Any]:
        """Return the method's arguments by name, or raise `TypeError`. Undeclared ones are dropped.

        One map may hold them all, as it does in Lua and when they are given as a task. With
        `ahead` they are a `WrittenCall`'s, and only the error means anything.
        """


class SignatureInputs:
    """The arguments of a contract that are declared by its method's type hints."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self.schema: Schema | None = None
        self._signature = _as_called(method).signature
        try:
            self.json = self._signature.json_schema()
        except PydanticUserError as error:
            raise ConfigError(
                f"the parameters of {method.__qualname__} must be plain data or pydantic models: "
                f"{str(error).splitlines()[0]}"
            ) from None

    def bind(
        self, name: str, args: list[Any], kwargs: dict[str, Any], *, ahead: bool = False
    ) -> dict[str, Any]:
        args, kwargs = _unpack_keyword_table(self.json, args, kwargs)
        declared = {key: value for key, value in kwargs.items() if key in self.json["properties"]}
        return self._signature.bind(name, args, declared, ahead=ahead)


class SchemaInputs:
    """The arguments of a contract that are declared by its `schema=`."""

    def __init__(self, method: Callable[..., Any], schema: Schema) -> None:
        self.json = schema.json
        self.schema: Schema | None = schema
        self._schema = schema
        self._names = list(all_properties(schema.json))
        self._fields = schema.field_names or self._names
        """The names that the properties have in Python, where they may differ from aliases."""
        parameters = self._parameters = _as_called(method).signature.parameters
        self._callable = inspect.Signature(parameters)
        sole = parameters[0] if len(parameters) == 1 else None
        whole = sole and sole.kind is not Parameter.VAR_KEYWORD and sole.name not in self._fields
        self._whole = sole.name if sole and whole else None
        """The name of the one parameter that takes the whole input, if the method has one."""
        try:
            self._arguments(dict.fromkeys(self._fields))
        except TypeError as error:
            raise ConfigError(
                f"{method.__qualname__} does not fit its schema ({error}): give it a parameter for "
                "each property, or **kwargs, or one parameter for the whole input"
            ) from None

    def bind(
        self, name: str, args: list[Any], kwargs: dict[str, Any], *, ahead: bool = False
    ) -> dict[str, Any]:
        given = by_name(self.json, args, kwargs)
        if self._names:
            given = {
                key: value for key, value in given.items() if key in (*self._names, *self._fields)
            }
        try:
            if ahead:
                self._schema.validate_ahead(given)
                return given
            return self._arguments(self._schema.validate(given))
        except Mismatch as error:
            takes = ", ".join(self._names)
            raise TypeError(f"bad call to {name}: {error}. It takes {takes}.") from None

    def _arguments(self, value: Any) -> dict[str, Any]:
        if self._whole:
            return {self._whole: value}
        fields = value if isinstance(value, dict) else vars(value)
        # An optional property that was left out is None, unless the method has a default.
        absent = {p.name: None for p in self._parameters if _is_needed(p, self._fields)}
        return self._callable.bind(**absent | fields).arguments


def by_name(schema: dict[str, Any], args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Match arguments to a schema's properties. They come in one map, in order or by keyword."""
    args, kwargs = _unpack_keyword_table(schema, args, kwargs)
    properties = all_properties(schema)
    if len(args) > len(properties):
        raise TypeError(f"too many arguments: it takes {', '.join(properties) or 'none'}")
    required = listed_in(flatten(schema, schema), "required")
    in_order = zip(properties, args, strict=False)
    return {name: arg for name, arg in in_order if arg is not None or name in required} | kwargs


def with_defaults(schema: Json, arguments: Json) -> Json:
    """Add the defaults that a tool's schema declares for the arguments that were left out."""
    return arguments | {
        name: field["default"]
        for name, field in all_properties(schema).items()
        if name not in arguments and isinstance(field, dict) and "default" in field
    }


def _unpack_keyword_table(
    schema: dict[str, Any], args: list[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """If a call's only argument holds all its arguments by name, turn it into keywords."""
    if len(args) != 1 or kwargs:
        return args, kwargs
    properties = all_properties(schema)
    first = types_of(next(iter(properties.values()), None), schema)
    if args[0] is None or is_keyword_table(
        args[0],
        properties,
        first_takes_map="object" in first,
        first_takes_empty=not first.isdisjoint({"object", "array"}),
    ):
        return [], dict(args[0] or {})
    return args, kwargs


def _is_needed(parameter: Parameter, properties: list[str]) -> bool:
    return parameter.name in properties and parameter.default is parameter.empty


def _as_called(method: Callable[..., Any]) -> HostFunction:
    try:
        return bind_method(method, object())
    except TypeError as error:
        raise ConfigError(f"{method.__qualname__}: {error}") from None


def bind_method(method: Callable[..., Any], agent: object) -> HostFunction:
    """Read a function of an agent's class as it is once `self` has been given."""
    return HostFunction(type(agent).__name__, types.MethodType(method, agent), Context)
