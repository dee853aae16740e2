"""Answers a snippet's calls from a fixed table of the host's functions."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from sandbox._host.base.slices import in_slices
from sandbox._host.functions.arguments import check_name
from sandbox._host.functions.calls import FinishedCall, SnippetCall
from sandbox._host.functions.host_function import HostFunction
from sandbox._wire.messages import Interface, WrittenCall
from sandbox._wire.pacing import pause


class FunctionTable:
    """The `CallHandler` of a `Sandbox`. It answers each call with the function of that name."""

    def __init__(
        self,
        functions: Mapping[str, Callable[..., Any] | Mapping[str, Callable[..., Any]]],
        language: Literal["lua", "python"],
    ) -> None:
        self._language = language
        self._functions: dict[str, HostFunction] = {}
        namespaces: dict[str, str | None] = {}
        for name, entry in functions.items():
            check_name(name, language)
            if not isinstance(entry, Mapping):
                self._functions[name] = HostFunction(name, entry)
                continue
            for member, function in entry.items():
                check_name(member, language)
                self._functions[f"{name}.{member}"] = HostFunction(f"{name}.{member}", function)
            namespaces[name] = None
        for name, host_function in self._functions.items():
            if "approval" in host_function.marks:
                raise ValueError(
                    f"{name} needs approval, and approvals need an agent: a Sandbox has nobody to "
                    "ask. Make it one of an agent's tools, or ask inside the function."
                )
            if "options" in host_function.marks:
                raise ValueError(
                    f"{name} has the options of tool(...), which only an agent applies. Give a "
                    "Sandbox the function itself."
                )
        hint = f"The host provides {', '.join(functions)}, with no import." if functions else ""
        self.interface = Interface(dict.fromkeys(self._functions), namespaces, hint)

    async def call(self, call: SnippetCall) -> object:
        return await self._functions[call.name].call(call.args, call.kwargs, self._language)

    def mistakes_in(self, call: WrittenCall) -> list[str]:
        return self._functions[call.name].mistakes_in(call, self._language)

    async def on_answered(self, number: int) -> None:
        """Do nothing: a sandbox's log is saved only by `dump`."""

    async def last_calls(self, calls: list[FinishedCall]) -> list[dict[str, Any]]:
        return await in_slices(list, map(self._describe, calls))

    def _describe(self, finished: FinishedCall) -> dict[str, Any]:
        pause()
        function = self._functions.get(finished.call.name)
        return finished.described(
            function.name_arguments(finished.call, self._language) if function else None
        )

    def on_kill(self) -> None:
        """Do nothing: the only work to stop is the current call, which is cancelled anyway."""
