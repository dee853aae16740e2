"""Answers one snippet's calls: to tools, to AgentTool, and to `finish`."""

from collections.abc import Mapping
from typing import Any, NoReturn

from orchestrator._definitions.errors import OutcomeError, Refusal
from orchestrator._definitions.outcome import Ok
from orchestrator._definitions.text import as_json, as_text
from orchestrator._definitions.tools import Function
from orchestrator._delegating.agent_tool import AgentTool
from orchestrator._delegating.caller import Caller
from orchestrator._delegating.frame import PREVIEW, Frame
from orchestrator._runtime.toolkit import Toolkit
from sandbox._host.calls import CallFailed, EndSnippet


class Dispatcher:
    def __init__(
        self, toolkit: Toolkit, context: Mapping[str, Any], caller: Caller, frame: Frame
    ) -> None:
        self._toolkit = toolkit
        self._context = context
        self._frame = frame
        self._agent_tool = AgentTool(toolkit.plan, caller, frame)
        self.answer: Ok | None = None
        """What the snippet gave to `finish`."""

    async def call(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> object:
        if name == "finish":
            self._finish(args, kwargs)
        try:
            if name in self._toolkit.functions:
                return await self._call_tool(self._toolkit.functions[name], args, kwargs)
            return await self._agent_tool.dispatch(name, args, kwargs)
        finally:
            await self._frame.save()

    def _finish(self, args: list[Any], kwargs: dict[str, Any]) -> NoReturn:
        if len(args) + len(kwargs) > 1 or kwargs.keys() - {"value"}:
            raise CallFailed(TypeError("finish takes one value: put several in a list or a map"))
        self.answer = Ok(args[0] if args else kwargs.get("value"))
        raise EndSnippet

    async def _call_tool(self, tool: Function, args: list[Any], kwargs: dict[str, Any]) -> object:
        shown = as_json([*args, kwargs] if kwargs else args, PREVIEW)
        details = {"asks_a_person": True} if tool.name in self._toolkit.questions else {}
        with (
            self._frame.child("tool", tool.name, shown, **details) as frame,
            frame.context(self._context) as context,
        ):
            if tool.name in frame.run.paid_tools:
                await _admit(frame)
            await frame.save()  # so that a crash cannot hide that it had begun
            value = await tool.call(args, kwargs, self._toolkit.language, context)
            frame.node.result = as_text(value, PREVIEW)
        return value

    def abandon(self) -> None:
        for work in list(self._frame.work):
            work.abort()


async def _admit(frame: Frame) -> None:
    try:
        await frame.admit_spending()
    except Refusal as refusal:
        raise CallFailed(OutcomeError(refusal.reason)) from None
