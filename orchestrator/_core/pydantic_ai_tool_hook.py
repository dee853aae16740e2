"""Runs a pydantic-ai agent's own tools inside the user's `around_tool_call` hook."""

from collections.abc import Awaitable, Callable
from copy import deepcopy
from functools import partial
from typing import Any

from pydantic_ai.exceptions import ApprovalRequired
from pydantic_ai.messages import ToolCallPart

from orchestrator._core.hooked_calls import call_through_hook
from orchestrator._core.native_cancellation import in_own_task
from orchestrator._core.scope import Scope
from orchestrator._spec.tools import NEEDS_APPROVAL
from sandbox.embedding import CallFailed


async def call_with_any_hook(
    call: ToolCallPart, proceed: Callable[[], Awaitable[Any]], scope: Scope, *, approved: bool
) -> Any:
    """Return the result, or raise what the tool or the hook did, for pydantic-ai to deal with."""
    if (hook := scope.run.runtime.around_tool_call) is None:
        return await proceed()
    asked: list[ApprovalRequired] = []

    async def run() -> object:
        try:
            return await proceed()
        except ApprovalRequired as error:
            asked.append(error)
            return NEEDS_APPROVAL

    hooked = partial(call_through_hook, hook, deepcopy(call.args_as_dict()), run, scope)
    try:
        value = await in_own_task(partial(hooked, only_once=approved, for_the_hook=deepcopy))
    except CallFailed as failure:
        raise failure.error from None
    if value is NEEDS_APPROVAL:
        raise asked[0]
    return value
