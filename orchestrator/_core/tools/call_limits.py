"""Holds one call to the `max_calls` of its tool."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from orchestrator._core.tree.scope import Scope
from orchestrator._spec.declarations.marks import options_in


def call_limits(*owners: tuple[str, Mapping[str, Any]]) -> dict[str, int]:
    """Map each of these names to the lowest `max_calls` among its marks, if they have any."""
    limits: dict[str, int] = {}
    for name, marks in owners:
        if (allowed := options_in(marks).max_calls) is not None:
            limits[name] = min(allowed, limits.get(name, allowed))
    return limits


class CallLimits:
    """`check` and `begin` raise `CancelCall`. If the tool then does no work, call `release`."""

    def __init__(self, limits: Mapping[str, int], scope: Scope) -> None:
        self._limits = limits
        self._counter = scope.turn_counter
        self._counted: list[str] = []

    def check(self) -> None:
        for name, allowed in self._limits.items():
            self._counter.check_call(name, allowed)

    async def begin(self, save: Callable[[], Awaitable[None]]) -> None:
        """Count the call, and then `save` that it begins."""
        try:
            for name, allowed in self._limits.items():
                await self._counter.admit_call(name, allowed)
                self._counted.append(name)
            await save()
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        while self._counted:
            self._counter.release(self._counted.pop())
