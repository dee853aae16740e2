"""Applies a tool's `max_calls` and `untrusted`, and the orchestrator's `secrets`, to one call."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from orchestrator._core.tree.scope import Scope
from orchestrator._spec.declarations.marks import options_in
from orchestrator._spec.declarations.tools import NEEDS_APPROVAL
from sandbox.embedding import CallFailed


def call_limits(*owners: tuple[str, Mapping[str, Any]]) -> dict[str, int]:
    """Map each of these names to the lowest `max_calls` among its marks, if they have any."""
    limits: dict[str, int] = {}
    for name, marks in owners:
        if (allowed := options_in(marks).max_calls) is not None:
            limits[name] = min(allowed, limits.get(name, allowed))
    return limits


class MarkedCall:
    """One call by a snippet or by a pydantic-ai agent. `check` and `begin` raise `CancelCall`."""

    def __init__(self, limits: Mapping[str, int], is_untrusted: bool, scope: Scope) -> None:
        self._limits = limits
        self._is_untrusted = is_untrusted
        self._counter = scope.turn_counter
        self._counted: list[str] = []

    def check(self) -> None:
        """Call this first, so that nobody is asked to approve a call that cannot be made."""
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
            self._release()
            raise

    async def run(
        self,
        call: Callable[[], Awaitable[object]],
        scope: Scope,
        without_secrets: Callable[[object], Awaitable[object]],
    ) -> object:
        """Make the call that `scope` traces. It may give `NEEDS_APPROVAL` or raise `CallFailed`."""
        try:
            value = await call()
        except CallFailed:
            self._expose(scope)
            raise
        if value is NEEDS_APPROVAL:  # the tool has done no work
            self._release()
            return value
        self._expose(scope)
        return await without_secrets(value) if scope.run.secrets else value

    def _expose(self, scope: Scope) -> None:
        if self._is_untrusted:
            scope.expose(scope.node.name)

    def _release(self) -> None:
        while self._counted:
            self._counter.release(self._counted.pop())
