"""Keeps the guests of paused trees that this process no longer owns, in case it resumes them.

The store has all that another process needs. But only a live guest is sure to resume its snippet,
with everything that a snapshot cannot hold.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from orchestrator._core.code.idle_guests import IdleGuests
from orchestrator._core.tree.checkpoints import Checkpoint
from sandbox.embedding import Log, Session


class _Kept(NamedTuple):
    session: Session
    options: Mapping[str, Any]


class KeptSandboxes:
    """Files each sandbox under its conversation, and that under the highest one in this process."""

    def __init__(self, idle: IdleGuests) -> None:
        self._idle = idle
        self._trees: dict[str, dict[str, _Kept]] = {}

    def keep(self, top_id: str, id: str, session: Session, options: Mapping[str, Any]) -> None:
        """Take a session from its conversation. It is kept only for as long as its guest is."""
        self._end(top_id, id)
        if session in self._idle:
            self._trees.setdefault(top_id, {})[id] = _Kept(session, options)
            self._idle.on_eviction(session, partial(self._end, top_id, id))
        else:
            session.reset()

    def take(self, id: str, options: Mapping[str, Any], stored: Checkpoint) -> Session | None:
        """Give a conversation its session back, unless its options or its state have moved on."""
        kept = self._trees.get(stored.top_id, {}).get(id)
        if kept and kept.options == options and _is_as_stored(kept.session, stored):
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

    def _end(self, top_id: str, id: str) -> None:
        if id in self._trees.get(top_id, ()):
            session = self._remove(top_id, id)
            self._idle.forget(session)
            session.reset()

    def _remove(self, top_id: str, id: str) -> Session:
        session = self._trees[top_id].pop(id).session
        if not self._trees[top_id]:
            del self._trees[top_id]
        return session


def _is_as_stored(session: Session, stored: Checkpoint) -> bool:
    files = None if session.files is None else dict(session.files)
    own = (session.variables, files, _entries(session.log))
    return own == (stored.variables, stored.files, _entries(stored.log))


def _entries(log: Log | None) -> list[bytes]:
    return list(log.entries[: log.length]) if log else []
