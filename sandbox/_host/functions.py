"""The `functions` of a `Sandbox`."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from sandbox._host.calls import CallFailed
from sandbox._host.concurrency import invoke
from sandbox._host.signature import check_name, signature_of
from sandbox._wire.messages import Interface, Language

Functions: TypeAlias = Mapping[str, Callable[..., Any] | Mapping[str, Callable[..., Any]]]
_MEMBERS_SHOWN = 20


class HostFunction:
    """The host's code, under the name by which snippets call it."""

    def __init__(
        self, name: str, function: Callable[..., Any], supplied: type | None = None
    ) -> None:
        if not callable(function):
            raise TypeError(f"{name} must be a function, not {type(function).__name__}")
        self.name = name
        self.function = function
        self.signature = signature_of(function, supplied)

    def bind(self, args: list[Any], kwargs: dict[str, Any], language: Language) -> dict[str, Any]:
        if language == "lua":
            args, kwargs = self.signature.from_lua(args)
        return self.signature.bind(self.name, args, kwargs)

    async def call(
        self, args: list[Any], kwargs: dict[str, Any], language: Language, supplied: object = None
    ) -> object:
        try:
            arguments = self.bind(args, kwargs, language)
            return await invoke(self.function, *self.signature.complete(arguments, supplied))
        except (Exception, SystemExit) as error:
            raise CallFailed(error) from error


def namespace_usage(name: str, members: list[str]) -> str:
    shown = ", ".join(f"{name}.{member}" for member in members[:_MEMBERS_SHOWN]) or "no functions"
    return f"It has {shown}{', and more' if len(members) > _MEMBERS_SHOWN else ''}."


class FunctionTable:
    """A `Host` that only calls functions."""

    def __init__(self, functions: Functions, language: Language) -> None:
        self._language = language
        self._functions: dict[str, HostFunction] = {}
        namespaces = {}
        for name, entry in functions.items():
            check_name(name, language)
            if not isinstance(entry, Mapping):
                self._functions[name] = HostFunction(name, entry)
                continue
            for member, function in entry.items():
                check_name(member, language)
                self._functions[f"{name}.{member}"] = HostFunction(f"{name}.{member}", function)
            namespaces[name] = namespace_usage(name, list(entry))
        hint = f"The host provides {', '.join(functions)}, with no import." if functions else ""
        self.interface = Interface(dict.fromkeys(self._functions), namespaces, hint)

    async def call(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> object:
        return await self._functions[name].call(args, kwargs, self._language)

    def abandon(self) -> None:
        """Cancelling the call in flight is all that there is to do."""
