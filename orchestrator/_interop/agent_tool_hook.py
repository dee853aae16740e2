"""Runs a pydantic-ai agent's own tools inside the user's `around_tool_call` hook."""

from collections.abc import Awaitable, Callable
from copy import deepcopy
from functools import partial
from typing import Any

from pydantic_ai.exceptions import ApprovalRequired

from orchestrator._core.tools.hooked_calls import call_through_hook
from orchestrator._core.tree.approvals import packed
from orchestrator._core.tree.cancellation import in_own_task
from orchestrator._core.tree.scope import Scope
from orchestrator._spec.declarations.tools import NEEDS_APPROVAL, ToolHook
from orchestrator._spec.schemas.checked_arguments import CheckedArguments, Values
from sandbox.embedding import CallFailed, in_slices, unpack


async def call_with_any_hook(
    hook: ToolHook | None,
    arguments: CheckedArguments,
    handler: Callable[[Values], Awaitable[Any]],
    scope: Scope,
    *,
    approved: bool,
) -> Any:
    """Return the result, or raise what the tool or the hook did, for pydantic-ai to deal with."""
    proceed = partial(handler, arguments.values)
    if hook is None:
        return await proceed()
    asked: list[ApprovalRequired] = []

    async def run() -> object:
        try:
            return await proceed()
        except ApprovalRequired as error:
            asked.append(error)
            return NEEDS_APPROVAL

    async def through_the_hook() -> object:
        given = await in_slices(unpack, await packed(arguments.show))
        return await call_through_hook(
            hook, given, run, scope, only_once=approved, for_the_hook=deepcopy
        )

    try:
        value = await in_own_task(through_the_hook)
    except CallFailed as failure:
        raise failure.error from None
    if value is NEEDS_APPROVAL:
        raise asked[0]
    return value
