"""Bounds how many calls run at once, counting those whose threads have outlived a cancellation."""

import threading
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Any

import anyio
import anyio.lowlevel

_POLL_INTERVAL = 0.002


class _Place:
    """Goes back to its semaphore when its task, and every thread that was left running, is done."""

    def __init__(self, semaphore: threading.Semaphore) -> None:
        self.semaphore = semaphore
        self.users = 1
        self._lock = threading.Lock()

    def keep_until(self, thread: Future[Any]) -> None:
        with self._lock:
            if not self.users:
                return
            self.users += 1
        thread.add_done_callback(self.leave)

    def leave(self, *_: object) -> None:
        with self._lock:
            self.users -= 1
            if not self.users:
                self.semaphore.release()


_held: ContextVar[tuple[_Place, ...]] = ContextVar("places", default=())


@asynccontextmanager
async def holding_a_place(semaphore: threading.Semaphore) -> AsyncIterator[None]:
    """Take a place for the length of the block, and of any thread that the block leaves running."""
    await anyio.lowlevel.checkpoint_if_cancelled()
    # This polls, because another thread may free the place. Callers make sure that it is rare.
    while not semaphore.acquire(blocking=False):
        await anyio.sleep(_POLL_INTERVAL)
    place = _Place(semaphore)
    token = _held.set((*_held.get(), place))
    try:
        yield
    finally:
        place.leave()
        _held.reset(token)


def holds_a_place_of(semaphore: threading.Semaphore) -> bool:
    return any(place.semaphore is semaphore and place.users for place in _held.get())


def keep_places_until(thread: Future[Any]) -> None:
    """Note that the current task has stopped waiting for a thread that is still at work."""
    for place in _held.get():
        place.keep_until(thread)
