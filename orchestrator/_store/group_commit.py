"""Writes the saves that are waiting, from all of an orchestrator's runs, in one transaction."""

from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

import anyio
import anyio.from_thread
import anyio.lowlevel

from orchestrator._core.tree.cancellation import Spawn
from orchestrator._records.errors import StoreError
from orchestrator._store import saves
from orchestrator._store.database import Database

# In a loop of calls, one's answer is then written along with the next one's beginning.
_SECONDS_FOR_ANOTHER_SAVE = 0.01
_SECONDS_TO_GATHER = 0.005
_LARGEST_GROUP = 500


class SaveSource(Protocol):
    def begin_save(self) -> saves.RunSave | None:
        """Give all that there is to write now. Unless that is nothing, `end_save` follows."""

    def end_save(self, is_written: bool) -> None: ...


@dataclass(slots=True)
class _Group:
    errors: dict[SaveSource, Exception | None] = field(default_factory=dict)
    """Has each member as a key."""
    waiters: int = 0
    has_leader: bool = False
    """Whether one of the tasks that wait for it keeps the time for all of them."""
    is_due: bool = False
    """Whether it waits for no more members."""
    is_done: bool = False
    changed: anyio.Event = field(default_factory=anyio.Event)

    @property
    def is_closed(self) -> bool:
        return self.is_done or len(self.errors) >= _LARGEST_GROUP

    def finish(self) -> None:
        self.is_done = True
        self.changed.set()


class GroupCommit:
    """One group is written at a time, while the next gathers. Use it on the orchestrator's loop.

    A saver is asked for its save only when its group's turn comes, so that one save has all that
    its tasks have noted by then. Tasks that have shared a commit tend to come back together, so a
    group waits a moment for as many as there were before.
    """

    def __init__(self, database: Database) -> None:
        self.database = database
        self._waiting: deque[_Group] = deque()
        self._is_writing = False
        self._expected_waiters = 0
        self._due: dict[SaveSource, float] = {}
        """When each saver that nobody waits for is to join a group, earliest first."""
        self._timer: anyio.CancelScope | None = None

    async def save(self, saver: SaveSource) -> None:
        """Wait until all that a saver has noted is durable. A cancellation ends only the wait."""
        group = self._join(saver)
        group.waiters += 1
        self._write_next()
        while not group.is_done:
            await (group.changed.wait() if group.has_leader else self._lead(group))
        if error := group.errors[saver]:
            raise error

    def save_soon(self, saver: SaveSource, spawn: Spawn) -> None:
        """Do not wait. If the save fails, the saver's next one meets the error."""
        self._due.setdefault(saver, anyio.current_time() + _SECONDS_FOR_ANOTHER_SAVE)
        if not self._timer:
            self._timer = anyio.CancelScope()
            spawn(partial(self._save_those_due, self._timer))

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    async def _lead(self, group: _Group) -> None:
        """Keep the time for a group. If this is cancelled, another of its waiters takes over."""
        group.has_leader = True
        try:
            with self.database.deadline():
                if not group.is_due:
                    with anyio.move_on_after(_SECONDS_TO_GATHER):
                        await group.changed.wait()
                    group.is_due = True
                    self._write_next()
                if not group.is_done:
                    await group.changed.wait()
        except StoreError as error:
            group.errors = dict.fromkeys(group.errors, error)
            group.finish()
        finally:
            group.has_leader, group.is_due = False, True
            if not group.is_done:
                group.changed.set()
                group.changed = anyio.Event()
            self._write_next()

    async def _save_those_due(self, timer: anyio.CancelScope) -> None:
        try:
            with timer:
                await anyio.sleep(_SECONDS_FOR_ANOTHER_SAVE)
                while self._due:
                    saver, due = next(iter(self._due.items()))
                    if due <= anyio.current_time():
                        self._join(saver).is_due = True
                    else:
                        self._write_next()
                        await anyio.sleep_until(due)
                self._write_next()
        finally:
            self._timer = None

    def _join(self, saver: SaveSource) -> _Group:
        self._due.pop(saver, None)
        if not self._waiting or self._waiting[-1].is_closed:
            self._waiting.append(_Group())
        self._waiting[-1].errors[saver] = None
        return self._waiting[-1]

    def _write_next(self) -> None:
        while self._waiting and not self._is_writing:
            group, begun = self._waiting[0], dict[SaveSource, saves.RunSave]()
            if not (group.is_due or group.is_closed or group.waiters >= self._expected_waiters):
                return
            self._waiting.popleft().is_due = True
            for saver in group.errors:
                try:
                    if save := saver.begin_save():
                        begun[saver] = save
                except Exception as error:  # it must reach that saver's run, and no other
                    group.errors[saver] = error
            if begun:
                self._submit(group, begun)
            else:
                group.finish()

    def _submit(self, group: _Group, begun: dict[SaveSource, saves.RunSave]) -> None:
        loop, end = anyio.lowlevel.current_token(), partial(self._end, group, list(begun))

        def on_done(errors: list[Exception | None]) -> None:
            with suppress(RuntimeError):  # the loop has ended, so nobody is waiting
                anyio.from_thread.run_sync(end, errors, token=loop)

        self._is_writing = True
        try:
            self.database.write_each(saves.write, list(begun.values()), on_done)
        except Exception as error:
            end([error] * len(begun))

    def _end(self, group: _Group, savers: list[SaveSource], errors: list[Exception | None]) -> None:
        for saver, error in zip(savers, errors, strict=True):
            group.errors[saver] = error
            saver.end_save(is_written=not error)
        group.finish()
        self._is_writing = False
        self._expected_waiters = group.waiters + sum(each.waiters for each in self._waiting)
        self._write_next()
