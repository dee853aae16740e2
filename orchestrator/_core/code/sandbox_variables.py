"""Reads a sandbox's variables between turns, and moves them to a sandbox with other settings."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from orchestrator._records.errors import ConfigError
from sandbox import Result, SnippetError
from sandbox.embedding import (
    CallFailed,
    FinishedCall,
    FunctionCall,
    Interface,
    Marker,
    MemoryAccount,
    Session,
    SnippetCall,
    Variables,
    in_slices,
)


class _NoCalls:
    """Declares an agent's names, and refuses every call to them."""

    def __init__(self, interface: Interface) -> None:
        self.interface = interface

    async def call(self, call: SnippetCall) -> object:
        raise CallFailed(RuntimeError(f"{call.name} cannot be called while a variable is copied"))

    async def on_answered(self, number: int) -> None:
        pass

    async def last_calls(self, calls: list[FinishedCall]) -> list[dict[str, Any]]:
        return []

    def on_kill(self) -> None:
        pass


async def evaluate(
    session: Session,
    request: str | FunctionCall,
    interface: Interface,
    memory: MemoryAccount | None = None,
    marker: Marker | None = None,
) -> Result:
    """Run code that may call no host function, or copy a variable."""
    with MemoryAccount(memory) as account:
        result = await session.run(request, _NoCalls(interface), memory=account, marker=marker)
        return await with_exact_value(result, result.value, marker) if marker else result


async def with_exact_value(result: Result, value: Any, marker: Marker) -> Result:
    """Give a result this value with its marked parts restored, or an error if one is not valid."""
    try:
        return replace(result, value=await in_slices(marker.restore, value))
    except ValueError as error:
        problem = SnippetError("runtime", f"the value cannot be copied: {error}")
        return replace(result, value=None, error=problem)


async def moved_session(
    old: Session | None, before: Mapping[str, Any], after: Mapping[str, Any], interface: Interface
) -> Session:
    """Start a session with the options `after`, and bring back in it all that `old` holds.

    `old` has the options `before`. It keeps its variables, so that an error here loses nothing.
    """
    state = await _state_of(old, before, after) if old else {}
    if old:
        state |= {"files": old.files, "mounts": old.mounts}
    try:
        new = Session(**after, **state)
    except ValueError as error:  # such as files that are past a lower limit
        raise ConfigError(str(error)) from error
    try:
        # A check restores the variables, and does not count as a snippet for `last_calls()`.
        known = set(new.lost_after_restore)
        errors = await new.check("", interface)
        had, has = (each["limits"].memory or math.inf for each in (before or after, after))
        if errors or (has < had and not known.issuperset(new.lost_after_restore)):
            cause = f" The new process's error was: {errors[0]}" if errors else ""
            raise ConfigError(
                "the sandbox's variables cannot be restored under the new settings, so it was left "
                f"as it is. It may need more memory.{cause}"
            )
    except BaseException:
        new.reset()
        raise
    return new


async def _state_of(
    old: Session, before: Mapping[str, Any], after: Mapping[str, Any]
) -> dict[str, Any]:
    await old.abandon_run()
    if before["language"] != after["language"]:
        listed = await evaluate(old, FunctionCall.reading(), Interface())
        names = listed.value if isinstance(listed.value, list) else []
        lost = [name for name in (*names, *listed.lost) if isinstance(name, str)]
        return {"variables": Variables(after["language"], b"", lost)}
    await old.park()  # this brings the snapshot up to date
    if (before["isolation"], after["isolation"]) != ("kernel", "process"):
        return {"variables": old.variables, "log": old.log}
    # Code that ran under the kernel's confinement is never run again without it.
    variables = old.variables and old.variables._replace(data_only=True)
    return {"variables": variables}
