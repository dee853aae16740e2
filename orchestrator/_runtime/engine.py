"""What an orchestrator's runs share, and the event loop that they run on."""

from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import anyio
from anyio.abc import TaskGroup

from orchestrator._definitions.errors import ConfigError, OrchestratorError
from orchestrator._definitions.events import Event
from orchestrator._definitions.outcome import Outcome
from orchestrator._definitions.placement import needs_temporal
from orchestrator._delegating.frame import Frame, Run, logger
from orchestrator._delegating.jobs import Work, end_all
from orchestrator._delegating.ledger import Ledger
from orchestrator._delegating.protocols import Journal
from orchestrator._delegating.rates import Counters, Gate, MemoryCounters
from orchestrator._delegating.resident import Resident
from orchestrator._runtime.models import Models
from orchestrator._runtime.servers import Servers
from orchestrator._runtime.services import Services
from sandbox import SandboxError
from sandbox._host.background import background, interruptible
from sandbox._host.concurrency import task_group

if TYPE_CHECKING:
    from orchestrator._remote.temporal import Temporal
    from orchestrator._store.journal import StoreJournal
    from orchestrator._store.store import Store

T = TypeVar("T")

Listener: TypeAlias = Callable[[Event], object]

ONLOOKERS: list[Listener] = []
"""Told of the events of every orchestrator. The notebook extension is one."""


class Engine:
    def __init__(
        self,
        telemetry: Listener,
        on_event: Listener | None,
        store: str | None,
        temporal: str | None,
    ) -> None:
        self.models = Models()
        self.servers = Servers(self.spawn)
        self.store = None if store is None else _store_at(store)
        self.temporal = None if temporal is None else _temporal_at(temporal, self.store, self._tell)
        self.counters: Counters = self.store.counters if self.store else MemoryCounters()
        self.chats: dict[str, Resident] = {}
        self._telemetry = telemetry
        self._listeners = [on_event] if on_event else []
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
                    await self.connect()
                    yield
                finally:
                    await self._shut_down()
        finally:
            self._tasks = None

    async def connect(self) -> None:
        """Find out now, before anything is paid for, if a server cannot be used."""
        if self.store:
            await self.store.open()
        if self.temporal:
            await self.temporal.connect()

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

    def temporal_for(self, agent: str) -> "Temporal":
        if not self.temporal:
            raise needs_temporal(agent)
        return self.temporal

    def services(self, journal: "StoreJournal | None") -> Services:
        return Services(self.models, self.servers, journal, self.temporal)

    def root(self, gate: Gate, services: Services, *ledgers: Ledger, call: str = "") -> Frame:
        """The place from which one call by the host starts."""
        run = Run(self._emit, self.spawn, gate, services.journal, call=call)
        if self.store and self.temporal:
            run.headcount = self.store.headcount
        return Frame.root(run, *ledgers)

    async def run(
        self, root: Frame, work: Callable[[], Awaitable[Outcome]], *, release: bool
    ) -> Outcome:
        """With `release`, the conversations in it are over when it is."""
        run = root.run

        async def saved() -> Outcome:
            try:
                return await work()
            finally:
                if run.journal:
                    with anyio.CancelScope(shield=True):
                        await _conclude(run.journal, release)

        self._running.add(run.job)
        try:
            outcome = await run.job.run(saved)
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
            if self.store:
                await self.store.close()

    def spawn(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        (self._tasks or background().tasks).start_soon(work)

    def _emit(self, event: Event) -> None:
        self._tell(event, self._telemetry)

    def _tell(self, event: Event, *also: Listener) -> None:
        for listener in (*also, *self._listeners, *ONLOOKERS):
            try:
                listener(event)
            except Exception:
                logger.exception("on_event raised; the run goes on")


async def _conclude(journal: Journal, release: bool) -> None:
    try:
        await journal.save()
    finally:
        if release:
            await journal.release()


def _store_at(url: str) -> "Store":
    from orchestrator._store.store import Store  # needs the extra

    return Store(url)


def _temporal_at(address: str, store: "Store | None", tell: Listener) -> "Temporal":
    if not store:
        raise ConfigError("Temporal needs a store too: the one that the workers were given")
    from orchestrator._remote.temporal import Temporal  # needs the extra

    return Temporal(address, store, tell)
