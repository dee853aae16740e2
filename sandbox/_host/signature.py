"""Turning a snippet's arguments into a call that a host function accepts."""

import inspect
import keyword
import re
import typing
import weakref
from collections.abc import Callable
from functools import partial
from inspect import Parameter
from typing import Any

from sandbox._host.type_hints import is_map, is_table, members, resolve
from sandbox._wire.messages import Language

if typing.TYPE_CHECKING:
    from pydantic import TypeAdapter

_LUA_KEYWORDS = frozenset({
    *("and", "break", "do", "else", "elseif", "end", "false", "for", "function", "goto", "if"),
    *("in", "local", "nil", "not", "or", "repeat", "return", "then", "true", "until", "while"),
})  # fmt: skip
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_MODULE_PREFIX = re.compile(r"\b(?:[a-z_]\w*\.|<locals>\.)+(?=[A-Z])")
_UNTYPED = (Parameter.empty, Any, object)
_cache: weakref.WeakKeyDictionary[Any, dict[Any, "Signature"]] = weakref.WeakKeyDictionary()


def is_keyword(name: str, language: Language) -> bool:
    return name in _LUA_KEYWORDS if language == "lua" else keyword.iskeyword(name)


def check_name(name: object, language: Language) -> None:
    """Raise `ValueError` unless a snippet could write this name."""
    if not (
        isinstance(name, str) and name.isidentifier() and (name.isascii() or language != "lua")
    ):
        raise ValueError(f"{name!r} is not a valid name in {language.title()}")
    if is_keyword(name, language):
        raise ValueError(f"{name!r} is a keyword in {language.title()}")


def signature_of(
    function: Callable[..., Any], supplied: type | None = None, *, method: bool = False
) -> "Signature":
    """A function's signature, remembered because validators are slow to build.

    With `method`, the function is read as it will be once bound.
    """
    if inspect.ismethod(function):
        function, method = function.__func__, True
    known = _cache.setdefault(function, {}) if inspect.isfunction(function) else {}
    if (supplied, method) not in known:
        known[supplied, method] = Signature(function, supplied, method)
    return known[supplied, method]


class Signature:
    """A function's parameters, less those of the `supplied` type, which only the host can fill."""

    def __init__(self, function: Callable[..., Any], supplied: type | None, method: bool) -> None:
        try:
            written = inspect.signature(function)
        except ValueError:  # a built-in that does not say
            written = inspect.signature(lambda *args, **kwargs: None)
        # What a partial has bound is often a tenant or a path, and is not the snippet's to change.
        self._pinned = set(function.keywords if isinstance(function, partial) else ())
        parameters = [
            parameter.replace(annotation=resolve(parameter.annotation, function))
            for parameter in list(written.parameters.values())[method:]
            if parameter.name not in self._pinned
        ]
        self._whole = inspect.Signature(parameters)
        self._supplied = [p.name for p in parameters if supplied in members(p.annotation)]
        self.parameters = [p for p in parameters if p.name not in self._supplied]
        self._visible = inspect.Signature(self.parameters)
        self._positional = all(p.kind is p.POSITIONAL_OR_KEYWORD for p in self.parameters)
        try:
            self.returns = resolve(written.return_annotation, function)
        except TypeError:
            self.returns = Parameter.empty  # it only documents
        self.adapters: dict[str, TypeAdapter[Any]] = {}
        if typed := [p for p in self.parameters if p.annotation not in _UNTYPED]:
            # Imported late: a sandbox with no typed function starts sooner without pydantic.
            from sandbox._host import validation

            self._validate = validation.validate
            self.adapters = {p.name: validation.adapter_for(p.annotation) for p in typed}

    def from_lua(self, args: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        """Read Lua's idioms: `f{a = 1}` passes keywords, and a trailing nil passes nothing."""
        if len(args) == 1 and self._means_keywords(args[0]):
            return [], dict(args[0])
        required = sum(p.default is p.empty for p in self.parameters)
        while self._positional and len(args) > required and args[-1] is None:
            args.pop()
        return args, {}

    def _means_keywords(self, table: object) -> bool:
        if table != [] and not (isinstance(table, dict) and all(type(key) is str for key in table)):
            return False
        if not self.parameters or self.parameters[0].kind is Parameter.VAR_KEYWORD:
            return True
        first = self.parameters[0]
        if not isinstance(table, dict):
            return first.default is not first.empty and not is_table(first.annotation)
        if len(self.parameters) == 1 and is_map(first.annotation):
            return False
        if first.annotation in _UNTYPED or is_map(first.annotation):
            # It could be the first argument instead, and is if its keys are not parameters.
            named = {p.name for p in self.parameters if p.kind not in _VARIADIC}
            if len(self.parameters) == 1:
                return bool(table) and table.keys() == named
            return not named.isdisjoint(table)
        return True

    def bind(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Validate a call, and give its arguments by name. A `TypeError` shows the right form."""
        try:
            for key in self._pinned.intersection(kwargs):
                raise TypeError(f"got an unexpected keyword argument {key!r}")
            if self._positional and not kwargs and len(args) == len(self.parameters):
                arguments = dict(zip(self._visible.parameters, args, strict=True))
            else:
                arguments = self._visible.bind(*args, **kwargs).arguments
            for key in self.adapters:
                if key in arguments:
                    arguments[key] = self._validated(key, arguments[key])
        except (TypeError, ValueError) as error:
            raise TypeError(f"bad call to {name}: {error}. Call it as {self.usage(name)}") from None
        return arguments

    def _validated(self, key: str, value: Any) -> Any:
        adapter, kind = self.adapters[key], self._visible.parameters[key].kind
        if kind is Parameter.VAR_POSITIONAL:
            return tuple(self._validate(adapter, item, key) for item in value)
        if kind is Parameter.VAR_KEYWORD:
            return {name: self._validate(adapter, item, name) for name, item in value.items()}
        return self._validate(adapter, value, key)

    def complete(
        self, arguments: dict[str, Any], supplied: object = None
    ) -> tuple[list[Any], dict[str, Any]]:
        """The positional and keyword arguments for the real call."""
        if self._positional and not self._supplied and len(arguments) == len(self.parameters):
            return [arguments[parameter.name] for parameter in self.parameters], {}
        bound = self._whole.bind_partial()
        bound.arguments.update(arguments, **dict.fromkeys(self._supplied, supplied))
        bound.apply_defaults()
        return list(bound.args), bound.kwargs

    def usage(self, name: str) -> str:
        parameters = ", ".join(map(str, self.parameters))
        return f"{name}({_MODULE_PREFIX.sub('', parameters)})"
