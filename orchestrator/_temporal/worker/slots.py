"""How many calls a worker takes from its queue at once."""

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
    """A call that waits for another lends its slot, or parents could fill them all for ever."""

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
        """For a message to an agent that is here. It has nowhere else to go, so it never waits."""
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
        """Every call goes through the queue, where any worker may take it."""

    def mark_slot_used(self, ctx: SlotMarkUsedContext) -> None:
        pass

    def release_slot(self, ctx: SlotReleaseContext) -> None:
        with suppress(RuntimeError):  # this is Temporal's thread, which can outlive the loop
            self._loop.call_soon_threadsafe(self._release)

    def _release(self) -> None:
        self._held -= 1
        self._changed.set()
