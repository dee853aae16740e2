"""Puts a pydantic-ai agent's own tools on our path to a tool, with pydantic-ai's exceptions."""

from collections.abc import Awaitable, Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import anyio.lowlevel
from pydantic_ai import ApprovalRequired, ModelRetry, RunContext, ToolFailed, ToolReturn
from pydantic_ai.exceptions import ToolFailedError, ToolRetryError
from pydantic_ai.messages import ToolCallPart

from orchestrator._core.tools.hooked_calls import call_through_hook
from orchestrator._core.tools.marked_calls import MarkedCall, call_limits
from orchestrator._core.tree.approvals import any_applies, in_force, packed
from orchestrator._core.tree.cancellation import in_own_task
from orchestrator._core.tree.scope import Scope
from orchestrator._interop.tools import marks_on, when_free
from orchestrator._records.errors import CancelCall
from orchestrator._spec.declarations.marks import is_untrusted, options_in, rules_for
from orchestrator._spec.declarations.tools import NEEDS_APPROVAL, ToolHook
from orchestrator._spec.validation.checked_arguments import CheckedArguments, Values
from sandbox.embedding import CallFailed, in_slices, to_plain, unpack, without_url_secrets


class MarkedTool:
    """One call that the agent's model has made."""

    def __init__(self, run: RunContext[Any], call: ToolCallPart, turn: Scope) -> None:
        assert run.tool_manager and run.tool_manager.tools
        self._name, self._turn, self._is_approved = call.tool_name, turn, run.tool_call_approved
        self._tool = run.tool_manager.tools[call.tool_name]
        self._marks = marks_on(self._tool)
        limits = call_limits((self._name, self._marks))
        self._call = MarkedCall(limits, is_untrusted(self._marks), turn)

    async def admit(self, arguments: CheckedArguments) -> None:
        """Raise as a pydantic-ai tool would, if the call needs approval or is one too many."""
        rules = in_force(
            [] if self._is_approved else rules_for(self._name, self._marks), self._turn
        )
        try:
            self._call.check()
            if rules and await any_applies(rules, await packed(arguments.show), self._turn):
                raise ApprovalRequired
            await self._call.begin(anyio.lowlevel.checkpoint_if_cancelled)
        except CancelCall as cancel:
            raise ToolFailed(cancel.reason.message) from None

    async def run(
        self,
        hook: ToolHook | None,
        arguments: CheckedArguments,
        handler: Callable[[Values], Awaitable[Any]],
        scope: Scope,
    ) -> Any:
        """Run the tool inside any `around_tool_call`. What either raises is left to pydantic-ai."""
        raised: list[BaseException] = []

        async def invoke() -> object:
            timeout = options_in(self._marks).timeout
            try:
                async with when_free(self._tool):
                    with anyio.move_on_after(timeout):
                        return await handler(arguments.values)
                raise ToolFailed(
                    f"{self._name} did not finish within {timeout:g} s. It may or may not have "
                    "had effect."
                )
            except ApprovalRequired as error:
                raised.append(error)
                return NEEDS_APPROVAL
            except Exception as error:
                raise CallFailed(error) from None

        async def through(hook: ToolHook) -> object:
            given = unpack(await packed(arguments.show))
            return await call_through_hook(
                hook, given, invoke, scope, only_once=self._is_approved, for_the_hook=deepcopy
            )

        async def hide(value: object) -> object:
            return await in_own_task(partial(in_slices, self._without_secrets, value))

        try:
            call = partial(in_own_task, partial(through, hook)) if hook else invoke
            if (value := await self._call.run(call, scope, hide)) is not NEEDS_APPROVAL:
                return value
        except CallFailed as failure:
            self._hide_secrets_in(failure.error)
            raised.append(failure.error)
        raise raised.pop()  # out here, so that the error keeps its own cause and context

    def _hide_secrets_in(self, error: BaseException) -> None:
        """Change the errors that go to the agent's model. Any other ends the turn."""
        if isinstance(error, ModelRetry | ToolFailed):
            error.message = self._turn.run.secrets.hide_in_error(error)
        elif isinstance(error, ToolRetryError | ToolFailedError):
            part = error.tool_retry if isinstance(error, ToolRetryError) else error.tool_failed
            told = self._without_secrets(part.content)
            part.content = without_url_secrets(told) if isinstance(told, str) else told

    def _without_secrets(self, value: Any) -> Any:
        """What has no secret is left as it is, because its class may matter to the agent."""
        if isinstance(value, ToolReturn):
            parts = ("return_value", "content", "metadata")
            return replace(value, **{n: self._without_secrets(getattr(value, n)) for n in parts})
        if isinstance(value, list):
            return [self._without_secrets(item) for item in value]
        plain = to_plain(value, or_repr=True)
        return value if (hidden := self._turn.run.secrets.hide_in(plain)) is plain else hidden
