"""The one path to a tool. It also routes a snippet's calls to `AgentTool` and to `finish`."""

from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, NoReturn

from orchestrator._core.agent_tool import AgentTool
from orchestrator._core.delegator import Delegator
from orchestrator._core.sandbox_names import SandboxNames
from orchestrator._core.scope import Scope
from orchestrator._records.errors import CancelCall, OutcomeError
from orchestrator._records.outcome import Ok
from orchestrator._records.text import as_json, as_text
from orchestrator._records.trace import PREVIEW_LENGTH
from orchestrator._spec.tools import Function, ValueWithNote
from sandbox import Image
from sandbox.embedding import (
    CallFailed,
    EndSnippet,
    FinishedCall,
    ImageLimits,
    SnippetCall,
    cut,
    one_at_a_time,
)

_NOTES_LENGTH = 100_000


class SnippetCalls:
    """Answers the calls of one snippet. This is the sandbox's `CallHandler` for an agent."""

    def __init__(self, names: SandboxNames, delegator: Delegator, scope: Scope) -> None:
        self.interface = names.interface
        self.answer: Ok | None = None
        """What the snippet gave to `finish`."""
        self.notes = ""
        """What tools said beside their values. It is shown with the snippet's output."""
        self.images: list[Image] = []
        """The images that came with those notes."""
        self._names = names
        self._scope = scope
        self._delegator = delegator

    async def call(self, call: SnippetCall) -> object:
        name, args, kwargs = call.name, call.args, call.kwargs
        if name == "finish":
            self._finish(args, kwargs)
        try:
            if name in self._names.tools:
                return await self._call_tool(self._names.tools[name], args, kwargs)
            agent_tool = AgentTool(self._names.spec, self._delegator, self._scope)
            return await agent_tool.dispatch(name, args, kwargs)
        finally:
            await self._scope.run.checkpointer.save()

    async def on_answered(self, number: int) -> None:
        pass

    async def last_calls(self, calls: list[FinishedCall]) -> list[dict[str, Any]]:
        return [
            {"name": call.name, "arguments": [*call.args, call.kwargs]}
            | ({"result": result} if error is None else {"error": error})
            for call, result, error in calls
        ]

    def on_kill(self) -> None:
        for work in list(self._scope.background):
            work.abort()

    def _finish(self, args: list[Any], kwargs: dict[str, Any]) -> NoReturn:
        if len(args) + len(kwargs) > 1 or kwargs.keys() - {"value"}:
            raise CallFailed(TypeError("finish takes one value: put several in a list or a map"))
        self.answer = Ok(args[0] if args else kwargs.get("value"))
        raise EndSnippet

    async def _call_tool(self, tool: Function, args: list[Any], kwargs: dict[str, Any]) -> object:
        shown = as_json([*args, kwargs] if kwargs else args, PREVIEW_LENGTH)
        details = {"asks_a_person": True} if tool.name in self._names.questions else {}
        with (
            self._scope.child("tool", tool.name, shown, **details) as scope,
            scope.user_context() as context,
        ):
            if tool.name in scope.host_call.paid_tools:
                await _admit_paid_tool(scope)
            await scope.run.checkpointer.save()  # so that a crash cannot hide that it had begun
            # `call` validates the arguments before it runs the tool.
            async with self._turn_for(tool):
                value = await tool.call(args, kwargs, self._names.language, context)
            if isinstance(value, ValueWithNote):
                self._add_note(f"{tool.name} also said: {value.note}")
                self.images = ImageLimits().select([*self.images, *value.images])
                value = value.value
            scope.node.result = as_text(value, PREVIEW_LENGTH)
        return value

    def _turn_for(self, tool: Function) -> AbstractAsyncContextManager[None]:
        holder = self._names.sequential_holders.get(tool.name)
        return nullcontext() if holder is None else one_at_a_time(holder)

    def _add_note(self, note: str) -> None:
        if len(self.notes) < _NOTES_LENGTH:
            self.notes += f"{cut(note, _NOTES_LENGTH)}\n"
            if len(self.notes) >= _NOTES_LENGTH:
                self.notes += "(Anything more that tools said is left out.)\n"


async def _admit_paid_tool(scope: Scope) -> None:
    try:
        await scope.admit_spending()
    except CancelCall as cancel:
        raise CallFailed(OutcomeError(cancel.reason)) from None
