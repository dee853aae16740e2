"""Keeps the stopped guests of one orchestrator, within `max_idle_memory`.

That includes the guests of paused trees that this process no longer owns, in case it resumes them.
The store has all that another process needs. But only a live guest is sure to resume its snippet,
with everything that a snapshot cannot hold.
"""

import math
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import anyio

from orchestrator._core.tree.cancellation import Spawn
from orchestrator._core.tree.checkpoints import Checkpoint
from orchestrator._records.errors import ConfigError, StoreError
from sandbox.embedding import Log, Mounted, Session

DEFAULT_MAX_IDLE_MEMORY = 2**30
_SECONDS_BETWEEN_LOOKS = 2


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


class _Kept(NamedTuple):
    session: Session
    options: Mapping[str, Any]


class KeptSandboxes:
    """Files each sandbox under its conversation, and that under the highest one in this process."""

    def __init__(
        self,
        idle: IdleGuests,
        spawn: Spawn,
        deleted_among: Callable[[Collection[str]], Awaitable[Collection[str]]],
    ) -> None:
        self._idle = idle
        self._spawn = spawn
        self._deleted_among = deleted_among
        self._watching: anyio.CancelScope | None = None
        self._trees: dict[str, dict[str, _Kept]] = {}

    def keep(self, top_id: str, id: str, session: Session, options: Mapping[str, Any]) -> None:
        """Take a session from its conversation. It is kept only for as long as its guest is."""
        self._end(top_id, id)
        if session in self._idle:
            self._trees.setdefault(top_id, {})[id] = _Kept(session, options)
            self._idle.on_eviction(session, partial(self._end, top_id, id))
            if not self._watching:
                self._watching = anyio.CancelScope()
                self._spawn(partial(self._end_deleted_trees, self._watching))
        else:
            session.reset()

    def take(
        self, id: str, options: Mapping[str, Any], stored: Checkpoint, mounts: Mapping[str, Mounted]
    ) -> Session | None:
        """Give a conversation its session back, unless its options or its state have moved on."""
        kept = self._trees.get(stored.top_id, {}).get(id)
        if kept and kept.options == options and _is_as_stored(kept.session, stored, mounts):
            self._remove(stored.top_id, id)
            return kept.session
        self._end(stored.top_id, id)
        return None

    def end_tree(self, top_id: str) -> None:
        for id in list(self._trees.get(top_id, ())):
            self._end(top_id, id)

    def close(self) -> None:
        for top_id in list(self._trees):
            self.end_tree(top_id)

    async def _end_deleted_trees(self, watching: anyio.CancelScope) -> None:
        """Look in the store, since nothing tells this process when another deletes a run."""
        with watching:
            while True:
                await anyio.sleep(_SECONDS_BETWEEN_LOOKS)
                with suppress(StoreError):
                    for top_id in await self._deleted_among(list(self._trees)):
                        self.end_tree(top_id)

    def _end(self, top_id: str, id: str) -> None:
        if id in self._trees.get(top_id, ()):
            session = self._remove(top_id, id)
            self._idle.forget(session)
            session.reset()

    def _remove(self, top_id: str, id: str) -> Session:
        session = self._trees[top_id].pop(id).session
        if not self._trees[top_id]:
            del self._trees[top_id]
        if self._watching and not self._trees:
            self._watching.cancel()
            self._watching = None
        return session


def _is_as_stored(session: Session, stored: Checkpoint, mounts: Mapping[str, Mounted]) -> bool:
    files = None if session.files is None else dict(session.files)
    own = (session.variables, files, _entries(session.log))
    is_same = own == (stored.variables, stored.files, _entries(stored.log))
    return is_same and _grants(session.mounts) == _grants(mounts)


def _grants(mounts: Mapping[str, Mounted]) -> dict[str, object]:
    return {name: (each.mount, each.record) for name, each in mounts.items()}


def _entries(log: Log | None) -> list[bytes]:
    return list(log.entries[: log.length]) if log else []
