"""Reads the events that workers send, for all of an orchestrator's queued calls at once."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import anyio

from orchestrator._core.tree.cancellation import Spawn
from orchestrator._records.errors import StoreError
from orchestrator._store import events
from orchestrator._store.database import Database
from orchestrator._temporal import sent_events
from orchestrator._temporal.sent_events import SentEvent
from sandbox.embedding import in_slices

_SECONDS_BETWEEN_POLLS = 0.05
_EVENTS_AT_ONCE = 200


class EventReceiver:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._handlers: dict[str, Callable[[SentEvent], None]] = {}
        self._is_polling = False
        self._in_order = anyio.Lock(fast_acquire=True)

    @contextmanager
    def receiving(
        self, spawn: Spawn, call: str, handle: Callable[[SentEvent], None]
    ) -> Iterator[None]:
        """During this block, give `handle` the events of a call as they come."""
        self._handlers[call] = handle
        if not self._is_polling:
            self._is_polling = True
            spawn(self._poll)
        try:
            yield
        finally:
            del self._handlers[call]

    async def deliver(self, call_ids: Collection[str]) -> None:
        """Hand out the events that have come for these calls."""
        async with self._in_order:
            # A write would take the database's lock, so a read first sees if there is anything.
            if found := await self._database.read(partial(events.have_come_for, call_ids=call_ids)):
                for call, batch in await self._database.write(partial(events.take, call_ids=found)):
                    await self._hand_out(call, await in_slices(sent_events.decoded, batch))

    async def _hand_out(self, call: str, batch: list[SentEvent]) -> None:
        for number, event in enumerate(batch, 1):
            if handle := self._handlers.get(call):
                handle(event)
            if number % _EVENTS_AT_ONCE == 0:
                await anyio.sleep(0)

    async def _poll(self) -> None:
        try:
            while self._handlers:
                with suppress(StoreError):  # each call finds the failure by itself
                    await self.deliver(list(self._handlers))
                await anyio.sleep(_SECONDS_BETWEEN_POLLS)
        finally:
            self._is_polling = False
