"""Validates a snippet's arguments, and turns them into a call that a host function accepts."""

import inspect
import json
import keyword
import re
import weakref
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property, partial
from inspect import Parameter
from typing import Any

from sandbox._host.functions.type_hints import (
    as_plain_parameter,
    constrained_hint,
    field_of,
    is_map,
    is_table,
    listed_items,
    members,
    resolve,
)
from sandbox._host.values.plain import to_plain
from sandbox._host.values.validation import Validator, object_schema
from sandbox._wire import bounds
from sandbox._wire.forking import Language

_LUA_KEYWORDS = frozenset({
    *("and", "break", "do", "else", "elseif", "end", "false", "for", "function", "goto", "if"),
    *("in", "local", "nil", "not", "or", "repeat", "return", "then", "true", "until", "while"),
})  # fmt: skip
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_MODULE_PREFIX = re.compile(r"\b(?:[a-z_]\w*\.|<locals>\.)+(?=[A-Z])")
_UNTYPED = (Parameter.empty, Any, object)
_cache: weakref.WeakKeyDictionary[Any, dict[Any, "Signature"]] = weakref.WeakKeyDictionary()


def check_name(name: object, language: Language) -> None:
    """Check that a snippet could use a name for a function or a variable.

    Args:
        name: The name to check.
        language: The language of the snippet.

    Raises:
        ValueError: The name is not an identifier in that language, or is one of its keywords.
    """
    if not (
        isinstance(name, str) and name.isidentifier() and (name.isascii() or language != "lua")
    ):
        raise ValueError(f"{name!r} is not a valid name in {language.title()}")
    if name in _LUA_KEYWORDS if language == "lua" else keyword.iskeyword(name):
        raise ValueError(f"{name!r} is a keyword in {language.title()}")


def is_keyword_table(
    value: object, names: Collection[str], *, first_takes_map: bool, first_takes_empty: bool
) -> bool:
    """Say whether a call's only argument holds its arguments by name, as in Lua's `f{a = 1}`.

    A map with text keys, or an empty table, is read as named arguments if it could not be the
    function's first argument. A map that could be either is read as named arguments only if one of
    its keys is the name of a parameter.

    Args:
        value: The only argument of the call.
        names: The names of the function's parameters.
        first_takes_map: Whether a map could be the first argument.
        first_takes_empty: Whether Lua's `{}`, which arrives as `[]`, could be the first argument.

    Returns:
        True to pass the entries of `value` as keywords, or False to pass it as one argument.
    """
    if not isinstance(value, dict):
        return isinstance(value, list) and not value and not first_takes_empty
    if len(value) > bounds.ARGUMENTS or not all(type(key) is str for key in value):
        return False
    return not first_takes_map or not value.keys().isdisjoint(names)


def signature_of(function: Callable[..., Any], supplied: type | None) -> "Signature":
    """Read a function's signature. The result is cached, because validators are slow to build."""
    is_method = inspect.ismethod(function)
    if inspect.ismethod(function):
        function = function.__func__
    known = _cache.setdefault(function, {}) if inspect.isfunction(function) else {}
    if (supplied, is_method) not in known:
        known[supplied, is_method] = Signature(function, supplied, is_method)
    return known[supplied, is_method]


class Signature:
    """The parameters of a function that a snippet can pass.

    Parameters of the `supplied` type are left out, because only the host can fill them.
    """

    def __init__(
        self, function: Callable[..., Any], supplied: type | None, is_method: bool
    ) -> None:
        try:
            written = inspect.signature(function)
        except ValueError:  # some built-in functions have no signature to inspect
            written = inspect.signature(lambda *args, **kwargs: None)
        # A snippet may not override a partial's keywords, which often name a tenant or a path.
        self._partial_keywords = set(function.keywords if isinstance(function, partial) else ())
        parameters = [
            parameter.replace(annotation=resolve(parameter.annotation, function))
            for parameter in list(written.parameters.values())[is_method:]
            if parameter.name not in self._partial_keywords
        ]
        self._whole = inspect.Signature(parameters)
        is_plain = all(p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)
        self._defaults = [(p.name, p.default) for p in parameters] if is_plain else None
        """Each parameter with its default, if all can be passed in either way."""
        self.supplied = [p.name for p in parameters if supplied in members(p.annotation)]
        """The names of the parameters that the host fills."""
        visible = [p for p in parameters if p.name not in self.supplied]
        self._fields = {p.name: field for p in visible if (field := field_of(p))}
        self.parameters = [
            as_plain_parameter(p, self._fields[p.name]) if p.name in self._fields else p
            for p in visible
        ]
        # With `Field`, a required parameter can follow an optional one, which Python would refuse.
        self._visible = inspect.Signature(self.parameters, __validate_parameters__=False)
        self._positional = all(p.kind is p.POSITIONAL_OR_KEYWORD for p in self.parameters)
        self._names = [p.name for p in self.parameters]
        self._required = {p.name for p in self.parameters if p.default is p.empty}
        self._required_count = max(
            (count for count, p in enumerate(self.parameters, 1) if p.default is p.empty), default=0
        )
        self.descriptions = {name: field.description for name, field in self._fields.items()}
        hints = {p.name: p.annotation for p in visible if p.annotation not in _UNTYPED}
        hints |= {name: constrained_hint(field) for name, field in self._fields.items()}
        self.validators = {
            name: Validator(hint, arbitrary_types=True) for name, hint in hints.items()
        }
        """The validator of each parameter that has a type."""
        try:
            self.returns = listed_items(resolve(written.return_annotation, function))
        except TypeError:
            self.returns = Parameter.empty  # a result is never checked against its hint

    @cached_property
    def result(self) -> Validator | None:
        """The validator of the result, which describes and serializes it, if it has a type."""
        if self.returns in _UNTYPED:
            return None
        try:
            return Validator(self.returns, arbitrary_types=True)
        except Exception:  # the hint only documents, so one that pydantic refuses does no harm
            return None

    def json_schema(self) -> dict[str, Any]:
        """Describe an object that holds the arguments by name."""
        named = [p for p in self.parameters if p.kind not in _VARIADIC]
        schema = object_schema(
            {p.name: self.validators.get(p.name) or Validator(Any) for p in named}
        )
        for p in named:
            if p.default is p.empty:
                schema.setdefault("required", []).append(p.name)
                continue
            with suppress(TypeError, ValueError):  # such a default is left unsaid
                default = json.loads(json.dumps(to_plain(p.default), allow_nan=False))
                schema["properties"][p.name]["default"] = default
        return schema

    def from_lua(self, args: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        """Apply Lua's conventions: `f{a = 1}` passes keywords, and trailing nils mean "omitted"."""
        if len(args) == 1 and self._holds_keywords(args[0]):
            return [], dict(args[0])
        while self._positional and len(args) > self._required_count and args[-1] is None:
            args.pop()
        return args, {}

    def _holds_keywords(self, table: Any) -> bool:
        if not isinstance(table, dict | list):
            return False
        names = [p.name for p in self.parameters if p.kind not in _VARIADIC]
        if not self.parameters or self.parameters[0].kind is Parameter.VAR_KEYWORD:
            return is_keyword_table(table, names, first_takes_map=False, first_takes_empty=False)
        first = self.parameters[0]
        is_untyped = first.annotation in _UNTYPED
        # A function's only parameter gets the whole table if it is declared as a map, or if it is
        # untyped and the table has several entries, which cannot all be keywords for one parameter.
        if len(self.parameters) == 1 and (is_map(first.annotation) or len(table) > 1):
            names = []
        return is_keyword_table(
            table,
            names,
            first_takes_map=is_untyped or is_map(first.annotation),
            first_takes_empty=first.default is first.empty or is_table(first.annotation),
        )

    def bind(
        self, name: str, args: list[Any], kwargs: dict[str, Any], *, ahead: bool = False
    ) -> dict[str, Any]:
        """Validate a call's arguments and return them by name, or raise `TypeError` with usage.

        With `ahead` they are a `WrittenCall`'s, and only the error means anything.
        """
        try:
            for key in self._partial_keywords.intersection(kwargs):
                raise TypeError(f"got an unexpected keyword argument {key!r}")
            arguments = self._match(args, kwargs)
            for key in self.validators:
                if key in arguments:
                    arguments[key] = self.validated(key, arguments[key], ahead=ahead)
        except (TypeError, ValueError) as error:
            raise TypeError(f"bad call to {name}: {error}. Call it as {self.usage(name)}") from None
        return arguments

    def _match(self, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Match arguments to parameters. `inspect` is slow, so it gets only the unusual calls."""
        if self._positional:
            arguments = dict(zip(self._names, args, strict=False))
            if kwargs:
                arguments |= {key: kwargs[key] for key in self._names[len(args) :] if key in kwargs}
            if len(arguments) == len(args) + len(kwargs) and self._required <= arguments.keys():
                return arguments
        return self._visible.bind(*args, **kwargs).arguments

    def by_name(self, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Name a call's arguments without checking them, since it may have failed its checks."""
        names = [p.name for p in self.parameters if p.kind < Parameter.VAR_POSITIONAL]
        named = dict(zip(names, args, strict=False))
        if rest := args[len(names) :]:
            variadic = (p.name for p in self.parameters if p.kind is Parameter.VAR_POSITIONAL)
            named[next(variadic, "args")] = rest
        return named | kwargs

    def validated(self, key: str, value: Any, *, ahead: bool = False) -> Any:
        validator, kind = self.validators[key], self._visible.parameters[key].kind
        validate: Callable[[Any, str], Any] = (
            validator.validate_ahead if ahead else validator.validate
        )
        if kind is Parameter.VAR_POSITIONAL:
            return tuple(validate(item, key) for item in value)
        if kind is Parameter.VAR_KEYWORD:
            return {name: validate(item, name) for name, item in value.items()}
        return validate(value, key)

    def with_field_defaults(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Add the defaults that are declared with `Field`. Their factories are called now."""
        for name, field in self._fields.items():
            if name not in arguments and not field.is_required():
                default = field.get_default(call_default_factory=True, validated_data=arguments)
                if field.validate_default:
                    default = self.validators[name].validate(default, name)
                arguments = arguments | {name: default}
        return arguments

    def complete(
        self, arguments: dict[str, Any], supplied: object = None
    ) -> tuple[list[Any], dict[str, Any]]:
        """Add the defaults and the `supplied` value, and return the call's args and kwargs."""
        if self._fields:
            arguments = self.with_field_defaults(arguments)
        if self.supplied:
            arguments = arguments | dict.fromkeys(self.supplied, supplied)
        if self._defaults is not None and self._required <= arguments.keys():
            return [arguments.get(name, default) for name, default in self._defaults], {}
        bound = self._whole.bind_partial()
        bound.arguments.update(arguments)
        bound.apply_defaults()
        return list(bound.args), bound.kwargs

    def usage(self, name: str) -> str:
        parameters = ", ".join(map(str, self.parameters))
        return f"{name}({_MODULE_PREFIX.sub('', parameters)})"
