"""Limits how many calls a worker takes from its queue at once."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from temporalio.worker import (
    CustomSlotSupplier,
    SlotMarkUsedContext,
    SlotPermit,
    SlotReleaseContext,
    SlotReserveContext,
)


class Slots(CustomSlotSupplier):
    """Gives Temporal one slot for each call, up to a limit.

    A call lends its slot while it waits for another call. Otherwise waiting parents could fill
    every slot, and their sub-agents would never run.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._held = 0
        self._lenders: Counter[str] = Counter()
        self._changed = asyncio.Event()
        self._loop = asyncio.get_running_loop()

    @contextmanager
    def lend(self, call: str) -> Iterator[None]:
        self._lenders[call] += 1
        self._changed.set()
        try:
            yield
        finally:
            self._lenders -= Counter([call])

    @contextmanager
    def occupy(self) -> Iterator[None]:
        """Hold a slot for a message to an agent that is in this worker's memory.

        It never waits for a free slot, because no other worker can take the message.
        """
        self._held += 1
        try:
            yield
        finally:
            self._release()

    async def reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit:
        while self._held >= self._count + len(self._lenders):
            self._changed.clear()
            await self._changed.wait()
        self._held += 1
        return SlotPermit()

    def try_reserve_slot(self, ctx: SlotReserveContext) -> None:
        """Never reserve a slot eagerly, so that each call is queued for any worker to take."""

    def mark_slot_used(self, ctx: SlotMarkUsedContext) -> None:
        pass

    def release_slot(self, ctx: SlotReleaseContext) -> None:
        # This runs on Temporal's thread, which can outlive the event loop.
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._release)

    def _release(self) -> None:
        self._held -= 1
        self._changed.set()
