"""Holds the parked guests of one orchestrator to `max_idle_memory`."""

import math
from collections import OrderedDict
from collections.abc import Callable

import anyio

from orchestrator._records.errors import ConfigError
from sandbox.embedding import Session

DEFAULT_MAX_IDLE_MEMORY = 2**30


def checked_idle_memory(value: object) -> float:
    """Return a value that was given for `max_idle_memory`, or raise `ConfigError`."""
    if value is None:
        return math.inf
    if type(value) is not int or value < 0:
        raise ConfigError(
            f"max_idle_memory must be a number of bytes, such as 2**30, or None, not {value!r}"
        )
    return value


class IdleGuests:
    """Evicts the least recently used guests, and first those whose eviction loses nothing."""

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self._used = 0
        self._whole: OrderedDict[Session, int] = OrderedDict()
        self._others: OrderedDict[Session, int] = OrderedDict()
        self._on_eviction: dict[Session, Callable[[], None]] = {}

    def __contains__(self, session: Session) -> bool:
        return session in self._whole or session in self._others

    async def park(self, session: Session) -> None:
        """Stop a session's guest, and evict as many as it takes to make room for that."""
        await session.park()
        if session in self or not (size := session.idle_memory):
            return
        if size > self._limit:  # it can never fit, so no other has to make room for it
            await self._evict(session)
            return
        (self._whole if session.is_whole else self._others)[session] = size
        self._used += size
        while self._used > self._limit:
            await self._evict(next(iter(self._whole or self._others)))

    def forget(self, session: Session) -> None:
        """Stop counting a guest, because it is about to be used or ended."""
        self._used -= self._whole.pop(session, 0) + self._others.pop(session, 0)
        self._on_eviction.pop(session, None)

    def on_eviction(self, session: Session, callback: Callable[[], None]) -> None:
        self._on_eviction[session] = callback

    async def _evict(self, session: Session) -> None:
        callback = self._on_eviction.get(session)
        self.forget(session)
        if callback:
            callback()
        with anyio.CancelScope(shield=True):  # it is no longer counted, so it must not survive
            await session.evict()
