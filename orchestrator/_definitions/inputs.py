"""A contract's arguments: declared by its method's signature, or by a schema."""

import inspect
from collections.abc import Callable, Collection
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
        first = next((p.annotation for p in self._parameters.values()), None)
        if _all_in_one(args, kwargs, self._parameters, is_map(first), is_table(first)):
            args, kwargs = [], dict(args[0] or {})
        declared = {key: value for key, value in kwargs.items() if key in self._parameters}
        return self.signature.bind(name, args, declared)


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
    first = next(iter(properties.values()), None)
    kind = first.get("type", "$ref" in first and "object") if isinstance(first, dict) else None
    if _all_in_one(args, kwargs, properties, kind == "object", kind in ("array", "object")):
        return dict(args[0] or {})
    if len(args) > len(properties):
        raise TypeError(f"too many arguments: it takes {', '.join(properties) or 'none'}")
    required = schema.get("required", ())
    in_order = zip(properties, args, strict=False)
    return {name: arg for name, arg in in_order if arg is not None or name in required} | kwargs


def _all_in_one(
    args: list[Any],
    kwargs: dict[str, Any],
    names: Collection[str],
    first_is_map: bool,
    first_is_table: bool,
) -> bool:
    """Whether a lone argument holds them all by name, and is not itself the first."""
    if len(args) != 1 or kwargs:
        return False
    if isinstance(args[0], dict):
        return not first_is_map or not args[0].keys().isdisjoint(names)
    return args[0] is None or (args[0] == [] and not first_is_table)


def _is_needed(parameter: Parameter, properties: list[str]) -> bool:
    return parameter.name in properties and parameter.default is parameter.empty


def _signature(method: Callable[..., Any]) -> Signature:
    try:
        return signature_of(method, Context, method=True)
    except TypeError as error:
        raise ConfigError(f"{method.__qualname__}: {error}") from None
