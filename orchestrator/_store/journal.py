"""Collects what one start by the host does, and writes it a step at a time."""

import secrets
import threading
import weakref
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import anyio
import anyio.from_thread
import anyio.lowlevel

from orchestrator._definitions.errors import StoreError
from orchestrator._definitions.saved import SavedStep, Terms
from orchestrator._definitions.trace import Node
from orchestrator._delegating.frame import Frame
from orchestrator._delegating.ledger import Ledger, Spent
from orchestrator._delegating.protocols import Spawn
from orchestrator._store import conversations, ledgers, tables, traces
from orchestrator._store.database import Database, Write
from orchestrator._store.transaction import Transaction

# A server takes a moment to notice that a killed process's connection has closed.
_SECONDS_FOR_AN_OWNER_TO_DIE = 0.2


@dataclass(eq=False)
class _Record:
    """A conversation that this journal has claimed."""

    id: str
    latest: SavedStep
    written: SavedStep | None = None
    in_doubt: bool = False
    """Whether a later step than that may have been written, by a save that was cancelled."""


@dataclass
class _Share:
    """What this process has put against one ledger."""

    id: str = field(default_factory=lambda: secrets.token_hex(12))
    written: Spent | None = None


class StoreJournal:
    def __init__(self, database: Database, terms: Terms | None = None, run: str = "") -> None:
        """It has `terms` if its top conversations are roots, and otherwise belongs to a `run`."""
        self.claim_id = secrets.token_hex(12)
        self._database = database
        self._terms = terms
        self._run = run
        self._records: dict[str, _Record] = {}
        self._shares: weakref.WeakKeyDictionary[Ledger, _Share] = weakref.WeakKeyDictionary()
        self._changed: dict[str, _Record] = {}
        self._noted: deque[Frame] = deque()
        self._writes: list[Write] = []
        self._one_at_a_time = anyio.Lock(fast_acquire=True)
        self._thread, self._loop = threading.get_ident(), anyio.lowlevel.current_token()
        self._abandoned = False
        self._has_claims = False

    def run_of(self, top: str) -> str:
        return self._run or top

    def note(self, frame: Frame) -> None:
        if frame.top and not self._abandoned:
            self._noted.append(frame)

    def erase(self, frame: Frame) -> None:
        self.include(partial(traces.remove, id=frame.id))

    def keep(self, id: str, step: SavedStep) -> None:
        record = self._changed[id] = self._records.setdefault(id, _Record(id, step))
        record.latest = step

    def include(self, write: Write) -> None:
        """Make this part of the next save."""
        self._writes.append(write)

    def forget(self, id: str) -> None:
        """That conversation will take no more steps."""
        self._records.pop(id, None)

    def disown(self, id: str) -> None:
        for record in self._records.values():
            if id in record.latest.sub_agents:
                others = {k: v for k, v in record.latest.sub_agents.items() if k != id}
                self.keep(record.id, replace(record.latest, sub_agents=others))

    def save_soon(self, spawn: Spawn) -> None:
        async def save() -> None:
            with suppress(StoreError):  # the next step will meet it
                await self.save()

        if threading.get_ident() != self._thread:
            with suppress(RuntimeError):  # an abandoned thread can outlive the loop
                anyio.from_thread.run_sync(self.save_soon, spawn, token=self._loop)
        elif not self._abandoned:
            spawn(save)

    async def save(self) -> None:
        """Those who wait while one save is under way share the next."""
        async with self._one_at_a_time:
            if self._abandoned or not (self._noted or self._changed or self._writes):
                return
            frames = list(dict.fromkeys(self._noted.popleft() for _ in range(len(self._noted))))
            changed, self._changed = self._changed, {}
            writes, self._writes = self._writes, []
            try:
                await self._write(frames, changed, writes)
            except BaseException:
                self._noted.extendleft(frames)
                self._changed = changed | self._changed
                self._writes = writes + self._writes
                raise

    async def refresh(self, candidates: Iterable[Ledger]) -> None:
        if shared := [ledger for ledger in candidates if ledger.elsewhere is not None]:
            shares = [(ledger.key, self._share(ledger).id) for ledger in shared]
            sums = await self._database.read(partial(ledgers.spent_by_others, shares=shares))
            for ledger, spent in zip(shared, sums, strict=True):
                ledger.elsewhere = spent

    async def claim(self, id: str, agent: str, *, by_force: bool) -> SavedStep | None:
        """Own a stored conversation. Whoever had it before can write no more of it."""
        take = partial(
            conversations.take, id=id, agent=agent, claim=self.claim_id, by_force=by_force
        )
        self._has_claims = True
        try:
            step = await self._database.write(take)
        except conversations.InUse:
            await anyio.sleep(_SECONDS_FOR_AN_OWNER_TO_DIE)
            step = await self._database.write(take)
        if step:
            self._records[id] = _Record(id, step, step)
        return step

    async def trace(self, node: str) -> Node:
        """What is stored below a node."""
        return await self._database.read(lambda tx: traces.Branch(tx, node).tree())

    async def lost_messages(self, step: SavedStep) -> list[Node]:
        """Those that a crash kept its sub-agents from answering. Each is given only once."""
        find = partial(traces.unanswered, run=self.run_of(step.top), agents=step.sub_agents)
        lost = await self._database.read(find) if step.sub_agents else {}
        if lost:
            self.include(partial(traces.settle, ended=lost))
        return list(lost.values())

    def abandon(self) -> None:
        """Write no more, as if this process had died. Its work must be cancelled at once."""
        self._abandoned = True

    async def release(self) -> None:
        self.abandon()
        if self._has_claims:
            self._has_claims = False
            self._database.owe(partial(conversations.release, claim=self.claim_id))
            await self._database.settle()

    def _share(self, ledger: Ledger) -> _Share:
        return self._shares.setdefault(ledger, _Share())

    async def _write(
        self, frames: list[Frame], changed: dict[str, _Record], writes: list[Write]
    ) -> None:
        # Each top conversation is written too: that checks that it is still this journal's.
        tops = {frame.top for frame in frames} | {record.latest.top for record in changed.values()}
        records = {id: self._records[id] for id in sorted(tops)} | changed
        steps = [(record, record.latest) for record in records.values()]
        new_variables = [
            (record.id, step)
            for record, step in steps
            if record.in_doubt or not record.written or step.variables != record.written.variables
        ]
        nodes = [traces.row_for(frame, self.run_of(frame.top), self.claim_id) for frame in frames]
        spent = self._spent(frames)

        def write(transaction: Transaction) -> None:
            for record, step in steps:
                if not record.written:
                    run = self.run_of(step.top)
                    conversations.add(transaction, record.id, run, step, self._terms, self.claim_id)
                conversations.advance(transaction, record.id, self.claim_id, step, record.written)
            for id, step in new_variables:
                conversations.set_variables(transaction, id, step)
            transaction.put(tables.nodes, nodes)
            transaction.put(tables.spending, [row for _, _, row in spent])
            for extra in writes:
                extra(transaction)

        self._has_claims = True
        for record, _ in steps:
            record.in_doubt = True
        for share, _, _ in spent:
            share.written = None
        await self._database.write(write)
        for record, step in steps:
            record.written, record.in_doubt = step, False
        for share, amounts, _ in spent:
            share.written = amounts

    def _spent(self, frames: list[Frame]) -> list[tuple[_Share, Spent, dict[str, Any]]]:
        """The ledgers above these frames that have changed, and their rows."""
        runs = {ledger: self.run_of(frame.top) for frame in frames for ledger in frame.ledgers}
        return [
            (share, spent, {"ledger": ledger.key, "share": share.id, "run": run, **spent._asdict()})
            for ledger, run in runs.items()
            if ledger.limited
            and (spent := ledger.spent_here()) != (share := self._share(ledger)).written
        ]
