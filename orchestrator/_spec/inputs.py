"""A contract's arguments: declared by its method's signature, or by a schema."""

import inspect
import types
from collections.abc import Callable
from inspect import Parameter
from typing import Annotated, Any, Protocol

from pydantic import Field, PydanticUserError, create_model

from orchestrator._records.errors import ConfigError
from orchestrator._spec.context import Context
from orchestrator._spec.schema import Schema
from sandbox.embedding import HostFunction, Mismatch, is_keyword_table


class Inputs(Protocol):
    json: dict[str, Any]
    """The JSON Schema of an object that holds all the arguments."""

    def bind(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return the method's arguments by name, or raise `TypeError`. Undeclared ones are dropped.

        One map may hold them all, as it does in Lua and when they are given as a task.
        """


class SignatureInputs:
    """The arguments of a contract that are declared by its method's type hints."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._signature = _as_called(method).signature
        self._parameters = {
            p.name: p
            for p in self._signature.parameters
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        }
        # The fields have aliases, because a parameter may be named `schema` and a field may not.
        fields: dict[str, Any] = {
            f"field_{index}": (
                Annotated[Any if p.annotation is p.empty else p.annotation, Field(alias=p.name)],
                ... if p.default is p.empty else p.default,
            )
            for index, p in enumerate(self._parameters.values())
        }
        try:
            self.json = create_model(method.__name__, **fields).model_json_schema()
        except PydanticUserError as error:
            raise ConfigError(
                f"the parameters of {method.__qualname__} must be plain data or pydantic models: "
                f"{str(error).splitlines()[0]}"
            ) from None

    def bind(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        args, kwargs = _unpack_keyword_table(self.json, args, kwargs)
        declared = {key: value for key, value in kwargs.items() if key in self._parameters}
        return self._signature.bind(name, args, declared)


class SchemaInputs:
    """The arguments of a contract that are declared by its `schema=`."""

    def __init__(self, method: Callable[..., Any], schema: Schema) -> None:
        self.json = schema.json
        self._schema = schema
        self._names = list(schema.json.get("properties", ()))
        parameters = self._parameters = _as_called(method).signature.parameters
        self._callable = inspect.Signature(parameters)
        sole = parameters[0] if len(parameters) == 1 else None
        whole = sole and sole.kind is not Parameter.VAR_KEYWORD and sole.name not in self._names
        self._whole = sole.name if sole and whole else None
        """The name of the one parameter that takes the whole input, if the method has one."""
        try:
            self._arguments(dict.fromkeys(self._names))
        except TypeError as error:
            raise ConfigError(
                f"{method.__qualname__} does not fit its schema ({error}): give it a parameter for "
                "each property, or **kwargs, or one parameter for the whole input"
            ) from None

    def bind(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        given = by_name(self.json, args, kwargs)
        if self._names:
            given = {key: value for key, value in given.items() if key in self._names}
        try:
            return self._arguments(self._schema.validate(given))
        except Mismatch as error:
            takes = ", ".join(self._names)
            raise TypeError(f"bad call to {name}: {error}. It takes {takes}.") from None

    def _arguments(self, value: Any) -> dict[str, Any]:
        if self._whole:
            return {self._whole: value}
        fields = value if isinstance(value, dict) else vars(value)
        # An optional property that was left out is None, unless the method has a default.
        absent = {p.name: None for p in self._parameters if _is_needed(p, self._names)}
        return self._callable.bind(**absent | fields).arguments


def by_name(schema: dict[str, Any], args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Match arguments to a schema's properties. They come in one map, in order or by keyword."""
    args, kwargs = _unpack_keyword_table(schema, args, kwargs)
    properties = schema.get("properties", {})
    if len(args) > len(properties):
        raise TypeError(f"too many arguments: it takes {', '.join(properties) or 'none'}")
    required = schema.get("required", ())
    in_order = zip(properties, args, strict=False)
    return {name: arg for name, arg in in_order if arg is not None or name in required} | kwargs


def _unpack_keyword_table(
    schema: dict[str, Any], args: list[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """If a call's only argument holds all its arguments by name, turn it into keywords."""
    if len(args) != 1 or kwargs:
        return args, kwargs
    properties = schema.get("properties", {})
    first = _types_of(next(iter(properties.values()), None), schema.get("$defs", {}))
    if args[0] is None or is_keyword_table(
        args[0],
        properties,
        first_takes_map="object" in first,
        first_takes_empty=not first.isdisjoint({"object", "array"}),
    ):
        return [], dict(args[0] or {})
    return args, kwargs


def _types_of(schema: Any, definitions: dict[str, Any]) -> set[str]:
    """Find the JSON types that a schema names, also through its references and unions."""
    if not isinstance(schema, dict):
        return set()
    if "$ref" in schema:
        others = dict(definitions)
        definition = others.pop(schema["$ref"].rpartition("/")[2], {"type": "object"})
        return _types_of(definition, others)
    named = schema.get("type", ())
    options = (
        _types_of(s, definitions) for s in [*schema.get("anyOf", ()), *schema.get("oneOf", ())]
    )
    return set([named] if isinstance(named, str) else named).union(*options)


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
