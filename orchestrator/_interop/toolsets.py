"""The pydantic-ai toolsets of one conversation, which to them is one run.

Their tools can depend on the conversation's context, so nothing here is shared with another.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import anyio

from orchestrator._core.tree.cancellation import Spawn, abort_all
from orchestrator._records.errors import CancelCall, ConfigError
from orchestrator._records.reason import Reason
from orchestrator._spec.declarations.tools import Tool, check_marks
from orchestrator._spec.reading.agent_spec import AgentSpec
from orchestrator._spec.reading.names import check_names

if TYPE_CHECKING:
    from orchestrator._interop.tools import OpenToolset

_SECONDS_TO_LIST = 60
_SECONDS_TO_CLOSE = 10
_SECONDS_TO_FINISH_ENTERING = 0.05


class Toolsets:
    def __init__(self, spawn: Spawn, context: Mapping[str, Any], conversation: str) -> None:
        self._spawn = spawn
        self._context = context
        self._conversation = conversation
        self._run: _ToolsetRun | None = None
        self._source: AgentSpec | None = None
        self._filled_in: AgentSpec | None = None

    async def filled_in(self, spec: AgentSpec) -> AgentSpec:
        """Return the spec with the functions that its toolsets offer now."""
        entries = [tool for tool in spec.tools if tool.toolset is not None]
        if self._run and not self._run.serves(entries):  # a notebook changes an agent's tools
            await self.close()
        if not entries:
            return spec
        if not self._run:
            self._run = _ToolsetRun(entries, spec, self._context, self._conversation)
            self._spawn(self._run.serve)
        listed = iter(await self._run.list_tools())
        tools = [tool if tool.toolset is None else next(listed) for tool in spec.tools]
        # The same object is returned while the tools stay the same, so its prompt is made once.
        if not (self._filled_in and self._source is spec and self._filled_in.tools == tools):
            filled_in = replace(spec, tools=tools)
            check_names(filled_in, list(spec.sub_agents.values()))
            for tool in tools:
                check_marks(tool)
            self._source, self._filled_in = spec, filled_in
        return self._filled_in

    async def close(self) -> None:
        run, self._run = self._run, None
        await abort_all([run] if run else [])


class _ToolsetRun:
    """Enters, lists and exits toolsets. That takes a task of its own, because a toolset may hold
    cancel scopes, and a conversation's turns run in the tasks of their callers.
    """

    def __init__(
        self, entries: Sequence[Tool], spec: AgentSpec, context: Mapping[str, Any], id: str
    ) -> None:
        # This loads pydantic-ai, which a program that lists one of its toolsets has done already.
        from orchestrator._interop.tools import open_toolsets

        self._entries = entries
        self._toolsets: list[OpenToolset] = open_toolsets(entries, spec.config.model, context, id)
        self._subject = f"The toolsets of {spec.name}"
        self._tools: list[Tool] = []
        self._error: Exception | None = None
        self._is_closing = self._is_busy = self._is_entering = False
        self._wanted, self._listed, self._ended = anyio.Event(), anyio.Event(), anyio.Event()
        self._scope, self._listing = anyio.CancelScope(), anyio.CancelScope()

    def serves(self, entries: Sequence[Tool]) -> bool:
        return not self._is_closing and entries == self._entries

    async def list_tools(self) -> list[Tool]:
        listed = self._listed
        self._wanted.set()
        try:
            await listed.wait()
        except BaseException:
            self.abort()  # or the next turn would get this listing, which is out of date by then
            raise
        if not self._is_closing:
            return self._tools
        error: BaseException = self._error or TimeoutError("they did not answer")
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, ConfigError):
            raise error
        raise CancelCall(Reason.raised("failed", f"{self._subject} cannot be listed", error))

    async def serve(self) -> None:
        try:
            with self._scope:
                async with AsyncExitStack() as entered:
                    await self._answer_requests(entered)
        except Exception as error:
            if not self._is_busy:  # a toolset failed as it was exited, which the runtime logs
                raise
            self._error = error
        finally:
            self._is_closing = True
            self._listed.set()
            self._ended.set()

    async def _answer_requests(self, entered: AsyncExitStack) -> None:
        self._is_busy = self._is_entering = True
        self._scope.deadline = anyio.current_time() + _SECONDS_TO_LIST
        for toolset in self._toolsets:
            if not self._is_closing:
                await toolset.enter(entered)
        self._is_busy = self._is_entering = False
        self._scope.deadline = math.inf
        # Only the listing is cancelled, and not the toolsets' exits, which may have to wait.
        with self._listing:
            await self._list_when_wanted()
        self._is_busy, self._is_closing = False, True
        self._scope.deadline = anyio.current_time() + _SECONDS_TO_CLOSE

    async def _list_when_wanted(self) -> None:
        while True:
            await self._wanted.wait()
            self._is_busy, self._listing.deadline = True, anyio.current_time() + _SECONDS_TO_LIST
            self._tools = [await toolset.next_step() for toolset in self._toolsets]
            self._is_busy, self._listing.deadline = False, math.inf
            listed, self._listed, self._wanted = self._listed, anyio.Event(), anyio.Event()
            listed.set()

    def abort(self) -> None:
        self._is_closing = True
        self._listing.cancel()
        if self._is_entering:
            self._scope.deadline = anyio.current_time() + _SECONDS_TO_FINISH_ENTERING

    async def wait(self) -> None:
        await self._ended.wait()
