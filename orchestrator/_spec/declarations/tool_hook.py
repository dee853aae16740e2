"""The types of `around_tool_call`, the hook around every tool call."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

from orchestrator._records.errors import ConfigError
from orchestrator._spec.context import Context


@dataclass(frozen=True)
class ToolCall:
    """One call from a snippet to a tool, as the `around_tool_call` hook is given it.

    async def audit(call: ToolCall, proceed):
        log.info("%s called %s with %s", call.agent, call.tool, call.arguments)
        return await proceed()
    """

    agent: str
    """The name of the agent whose snippet made the call."""
    tool: str
    """The name that the snippet called, such as `Orders.total`."""
    arguments: dict[str, Any]
    """A plain copy of the checked arguments, by name. Changing it does not change the call."""
    context: Context
    """The run's context, with this call's `call_id` and deadline."""


Proceed: TypeAlias = Callable[[], Awaitable[Any]]
ToolHook: TypeAlias = Callable[[ToolCall, Proceed], Awaitable[Any]]


def checked_hook(value: object) -> ToolHook | None:
    """Return a value that was given for `around_tool_call`, or raise `ConfigError`."""
    if value is None:
        return None
    wanted = "around_tool_call must be an async function of (call, proceed)"
    if not callable(value) or isinstance(value, type):
        raise ConfigError(f"{wanted}, not {value!r}")
    candidates = (value, inspect.unwrap(value), type(value).__call__)
    if not any(map(inspect.iscoroutinefunction, candidates)):
        raise ConfigError(f"{wanted}: define it with `async def`, so that it can await proceed()")
    try:
        inspect.signature(value, follow_wrapped=False).bind("call", "proceed")
    except TypeError as error:
        raise ConfigError(f"{wanted}: {error}") from None
    return cast(ToolHook, value)
