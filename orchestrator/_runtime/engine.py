"""What an orchestrator's runs share, and the event loop that they run on."""

from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskGroup

from orchestrator._definitions.errors import OrchestratorError
from orchestrator._definitions.events import Event
from orchestrator._definitions.outcome import Outcome
from orchestrator._delegating.frame import Frame, Run, logger
from orchestrator._delegating.jobs import Work, end_all
from orchestrator._delegating.ledger import Ledger
from orchestrator._delegating.rates import Counters, Gate, MemoryCounters
from orchestrator._delegating.resident import Resident
from orchestrator._runtime.models import Models
from orchestrator._runtime.servers import Servers
from sandbox import SandboxError
from sandbox._host.background import background, interruptible
from sandbox._host.concurrency import task_group

T = TypeVar("T")

ONLOOKERS: list[Callable[[Event], object]] = []
"""Told of the events of every orchestrator. The notebook extension is one."""


class Engine:
    def __init__(self, listeners: list[Callable[[Event], object]]) -> None:
        self.models = Models()
        self.servers = Servers(self._spawn)
        self.counters: Counters = MemoryCounters()
        self.chats: dict[str, Resident] = {}
        self._listeners = listeners
        self._running: set[Work] = set()
        self._tasks: TaskGroup | None = None
        """The caller's, under `async with`. Otherwise all runs on the background loop."""
        self._in_background = False
        self._closed = False

    @asynccontextmanager
    async def on_callers_loop(self) -> AsyncIterator[None]:
        if self._in_background or self._tasks or self._closed:
            raise OrchestratorError("`async with` needs a new Orchestrator: this one has been used")
        try:
            async with task_group() as self._tasks:
                try:
                    yield
                finally:
                    await self._shut_down()
        finally:
            self._tasks = None

    async def on_its_loop(self, work: Callable[[], Awaitable[T]]) -> T:
        if self._tasks:
            return await interruptible(work)
        self._in_background = True
        return await background().run(work)

    def block_on(self, work: Callable[[], Awaitable[T]]) -> T:
        if self._tasks:
            raise OrchestratorError("this orchestrator is inside `async with`: use `await` there")
        self._in_background = True
        try:
            return background().block_on(work)
        except SandboxError as error:
            raise OrchestratorError(str(error)) from None

    def close(self) -> None:
        if not self._closed:
            self.block_on(self._shut_down)

    def check_open(self) -> None:
        if self._closed:
            raise OrchestratorError("this orchestrator is closed: make a new one")

    def root(self, gate: Gate, *ledgers: Ledger) -> Frame:
        """The place from which one call by the host starts."""
        return Frame.root(Run(self._emit, self._spawn, gate), *ledgers)

    async def run(self, root: Frame, work: Callable[[], Awaitable[Outcome]]) -> Outcome:
        run = root.run
        self._running.add(run.job)
        try:
            outcome = await run.job.run(work)
        finally:
            self._running.remove(run.job)
        if run.error:
            raise run.error
        # A stop unwinds past the place that would have attached the trace.
        return replace(outcome, trace=next(iter(root.node.children), None))

    async def _shut_down(self) -> None:
        self._closed = True
        await end_all([*self._running, *self.chats.values()])
        with anyio.CancelScope(shield=True):
            await self.servers.close()
            await self.models.close()

    def _spawn(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        (self._tasks or background().tasks).start_soon(work)

    def _emit(self, event: Event) -> None:
        for listener in (*self._listeners, *ONLOOKERS):
            try:
                listener(event)
            except Exception:
                logger.exception("on_event raised; the run goes on")
