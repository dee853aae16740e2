"""Runs a tool inside the user's `around_tool_call` hook.

Only what the hook returns or raises leaves this module, so nothing else is traced or stored.
"""

from collections.abc import Awaitable, Callable
from typing import Any

import anyio
import anyio.lowlevel

from orchestrator._core.tree.scope import Scope
from orchestrator._records.text import as_text
from orchestrator._spec.declarations.tools import NEEDS_APPROVAL, ToolCall, ToolHook, ValueWithNote
from sandbox.embedding import CallFailed, call_function, in_slices, split_images, to_plain

_WITH_NOTE = {"_value", "_content", "_images"}


async def call_through_hook(
    hook: ToolHook,
    arguments: dict[str, Any],
    run: Callable[[], Awaitable[object]],
    scope: Scope,
    *,
    only_once: bool,
    for_the_hook: Callable[[object], Any],
) -> object:
    """Return what the hook makes of the call, or `NEEDS_APPROVAL` if the tool asked for that."""
    name, runs, is_over = scope.node.name, 0, False
    waits_for_approval = anyio.CancelScope()

    async def proceed() -> Any:
        nonlocal runs
        if is_over or waits_for_approval.cancel_called:
            raise RuntimeError(f"the call to {name} is over, so proceed() cannot run it")
        if runs and only_once:
            raise RuntimeError(f"the call to {name} was approved to run once, and it has run")
        runs += 1
        if isinstance(value := await _value_or_failure(run), CallFailed):
            raise value.error
        if value is NEEDS_APPROVAL:
            # The hook is cancelled, because it might take an exception for the tool's failure.
            waits_for_approval.cancel()
            await anyio.lowlevel.checkpoint()
            raise RuntimeError(f"the call to {name} waits for approval")  # the hook is shielded
        return await in_slices(for_the_hook, value)

    try:
        with waits_for_approval, scope.user_context() as context:
            call = ToolCall(scope.agent.name, name, arguments, context)
            result = await call_function(hook, [call, proceed], {})
            result = await in_slices(from_plain_copy, result)
    except (Exception, SystemExit) as error:
        if not waits_for_approval.cancel_called:
            raise CallFailed(error) from None
    finally:
        is_over = True
    return NEEDS_APPROVAL if waits_for_approval.cancel_called else result


async def _value_or_failure(run: Callable[[], Awaitable[object]]) -> object:
    try:
        return await run()
    except CallFailed as failure:
        return failure


def plain_copy(value: object, name: str, dataframes: bool) -> Any:
    """Copy a result as plain data, so that redacting it in place cannot change the tool's own.

    A note would otherwise reach the model past the hook, so it is put in a map with the value.
    """
    if isinstance(value, ValueWithNote):
        media = [{"data": each.data, "media_type": each.media_type} for each in value.media]
        value = {"_value": value.value, "_content": value.note, "_images": media}
    try:
        return to_plain(value, dataframes=dataframes)
    except Exception as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"the result of {name} cannot enter the sandbox: {error}") from None


def from_plain_copy(result: Any) -> object:
    if not (isinstance(result, dict) and result.keys() == _WITH_NOTE):
        return result
    _, media = split_images(result["_images"])
    if not (result["_content"] or media):
        return result["_value"]
    return ValueWithNote(result["_value"], as_text(result["_content"] or ""), media)
