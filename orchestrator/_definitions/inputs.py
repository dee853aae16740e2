"""A contract's arguments: declared by its method's signature, or by a schema."""

import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Annotated, Any, Protocol

from pydantic import Field, PydanticUserError, create_model

from orchestrator._definitions.context import Context
from orchestrator._definitions.errors import ConfigError
from orchestrator._definitions.schema import Schema
from sandbox._host.signature import Signature, signature_of
from sandbox._host.type_hints import is_map, is_table
from sandbox._host.validation import Mismatch


class Inputs(Protocol):
    json: dict[str, Any]
    signature: Signature

    def bind(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The method's arguments, or a `TypeError`. Undeclared ones are dropped.

        One map may hold them all, as it does in Lua and when they are given as a task.
        """


class SignatureInputs:
    def __init__(self, method: Callable[..., Any]) -> None:
        self.signature = _signature(method)
        self._parameters = {
            p.name: p
            for p in self.signature.parameters
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        }
        # Aliases, because a parameter may be called `schema` or `json`, and a field may not.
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
        if len(args) == 1 and not kwargs and self._holds_all(args[0]):
            args, kwargs = [], dict(args[0] or {})
        declared = {key: value for key, value in kwargs.items() if key in self._parameters}
        return self.signature.bind(name, args, declared)

    def _holds_all(self, value: object) -> bool:
        first = next(iter(self._parameters.values()), None)
        if isinstance(value, dict):
            return not (first and is_map(first.annotation)) or not value.keys().isdisjoint(
                self._parameters
            )
        return value is None or (value == [] and not (first and is_table(first.annotation)))


class SchemaInputs:
    def __init__(self, method: Callable[..., Any], schema: Schema) -> None:
        self.signature = _signature(method)
        self.json = schema.json
        self._schema = schema
        self._names = list(schema.json.get("properties", ()))
        parameters = self.signature.parameters
        self._callable = inspect.Signature(parameters)
        sole = parameters[0] if len(parameters) == 1 else None
        whole = sole and sole.kind is not Parameter.VAR_KEYWORD and sole.name not in self._names
        self._whole = sole.name if sole and whole else None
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
        absent = {p.name: None for p in self.signature.parameters if _is_needed(p, self._names)}
        return self._callable.bind(**absent | fields).arguments


def by_name(schema: dict[str, Any], args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Arguments for a schema's properties, given in one map, in order, or by keyword."""
    properties = schema.get("properties", {})
    if len(args) == 1 and not kwargs and _holds_all(args[0], properties):
        return dict(args[0] or {})
    if len(args) > len(properties):
        raise TypeError(f"too many arguments: it takes {', '.join(properties) or 'none'}")
    required = schema.get("required", ())
    in_order = zip(properties, args, strict=False)
    return {name: arg for name, arg in in_order if arg is not None or name in required} | kwargs


def _holds_all(value: object, properties: dict[str, Any]) -> bool:
    first = next(iter(properties.values()), None)
    kind = first.get("type", "$ref" in first and "object") if isinstance(first, dict) else None
    if isinstance(value, dict):
        return kind != "object" or not value.keys().isdisjoint(properties)
    return value is None or (value == [] and kind not in ("array", "object"))


def _is_needed(parameter: Parameter, properties: list[str]) -> bool:
    return parameter.name in properties and parameter.default is parameter.empty


def _signature(method: Callable[..., Any]) -> Signature:
    try:
        return signature_of(method, Context, method=True)
    except TypeError as error:
        raise ConfigError(f"{method.__qualname__}: {error}") from None
