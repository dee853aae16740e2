"""The `Checkpointer` of a run that has a store."""

import math
import secrets
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import anyio
import anyio.from_thread
import anyio.lowlevel
from sqlalchemy import func, select

from orchestrator._core.tree.cancellation import Spawn
from orchestrator._core.tree.checkpoints import (
    CallRecord,
    Checkpoint,
    Checkpointer,
    RecordedConversation,
    RecordedScope,
    StoredOptions,
)
from orchestrator._core.tree.scope import RunServices
from orchestrator._limits.ledger import Ledger, Spent
from orchestrator._records.errors import ConversationBusy, StoreError
from orchestrator._records.trace import Node
from orchestrator._store import conversations, listing, runs, saves, traces
from orchestrator._store.database import Database, Write
from orchestrator._store.tables import spending
from orchestrator._store.transaction import Transaction
from sandbox.embedding import Session

# A server takes a moment to notice that a killed process's connection has closed.
_SECONDS_FOR_AN_OWNER_TO_DIE = 0.2
# In a loop of calls, one's answer is then written along with the next one's beginning.
_SECONDS_FOR_ANOTHER_SAVE = 0.01


@dataclass(eq=False)
class _Record:
    """A conversation that this run owns."""

    id: str
    latest: Checkpoint
    written: Checkpoint | None = None
    in_doubt: bool = False
    calls: dict[str, CallRecord | None] = field(default_factory=dict)
    """The records of its calls that have changed since they were written."""


@dataclass
class _Share:
    """What this process has spent against one ledger. Each share has a row of its own."""

    id: str = field(default_factory=lambda: secrets.token_hex(12))
    written: Spent | None = None


class StoreCheckpointer(Checkpointer):
    """Collects notes of what a run does, and writes them in one transaction at each `save`."""

    is_durable = True

    def __init__(
        self,
        database: Database,
        options: StoredOptions,
        part_of: str,
        closing: threading.Event,
        spawn: Spawn,
    ) -> None:
        self.claim_id = secrets.token_hex(12)
        """The token that marks the conversations that this run owns."""
        self.database = database
        self._spawn = spawn
        self._closing = closing
        """Is set as the orchestrator closes, which freezes every run."""
        self._frozen = False
        self._options = options
        self._part_of = part_of
        self._records: dict[str, _Record] = {}
        self._shares: weakref.WeakKeyDictionary[Ledger, _Share] = weakref.WeakKeyDictionary()
        self._changed: dict[str, _Record] = {}
        self._noted: deque[RecordedScope] = deque()
        self._refunded: dict[Ledger, str] = {}
        """Ledgers that have changed outside any scope, each with its top conversation's id."""
        self._writes: list[Write] = []
        self._one_at_a_time = anyio.Lock(fast_acquire=True)
        self._saves_begun = self._last_saved = 0
        self._timer: anyio.CancelScope | None = None
        self._due = math.inf
        """When a `save_soon` is to be made, unless another save has begun by then."""
        self._thread, self._loop = threading.get_ident(), anyio.lowlevel.current_token()
        self._abandoned = False
        self._has_claims = False

    def root_id(self, top_id: str) -> str:
        """Return the id of the root agent above a top conversation. Every row is filed under it."""
        return self._part_of or top_id

    def record_scope(self, scope: RecordedScope) -> None:
        if scope.top_id and not self._abandoned:
            self._noted.append(scope)

    def record_conversation(self, conversation: RecordedConversation) -> None:
        if self._is_frozen and (record := self._records.get(conversation.id)):
            if (progress := record.latest.progress) and not progress.ended:
                progress = replace(progress, shut_down=True)
                self._record(record.id, replace(record.latest, progress=progress))
            return
        checkpoint = conversation.checkpoint()
        # A sub-agent that takes only one turn needs its data only until that turn has ended.
        takes_one_turn = not conversation.long_lived and conversation.id != conversation.top_id
        if takes_one_turn and checkpoint.progress and checkpoint.progress.ended:
            checkpoint = replace(checkpoint, variables=None, files=None, log=None, mounts={})
        self._record(conversation.id, checkpoint)

    def record_call(self, conversation_id: str, call_id: str, record: CallRecord | None) -> None:
        if not self._is_frozen and (caller := self._records.get(conversation_id)):
            self._changed[conversation_id] = caller
            caller.calls[call_id] = record

    def freeze(self) -> None:
        """Keep the conversations as they are now, so that a cancelled turn can resume elsewhere.

        The trace and the spending are still written.
        """
        self._frozen = True

    @property
    def is_handing_over(self) -> bool:
        """Whether the run has stopped recording its turns, which may resume in another process."""
        return self._is_frozen or self._abandoned

    @property
    def _is_frozen(self) -> bool:
        return self._frozen or self._closing.is_set()

    @contextmanager
    def record_queued(self, placeholder: RecordedScope) -> Iterator[None]:
        # Its node exists only in the store, until the message's turn has a node of its own.
        self.record_scope(placeholder)
        self.save_soon()
        yield
        self.include(partial(traces.remove, id=placeholder.node.id))

    def record_refund(self, ledgers: Iterable[Ledger], top_id: str) -> None:
        self._refunded |= {ledger: top_id for ledger in ledgers if ledger in self._shares}

    def record_expired(self, id: str) -> None:
        for record in self._records.values():
            if id in record.latest.sub_agents:
                others = {k: v for k, v in record.latest.sub_agents.items() if k != id}
                self._record(record.id, replace(record.latest, sub_agents=others))

    def record_closed(self, id: str) -> None:
        # The record of a top conversation is kept, because every save writes it.
        if id in self._records and self._records[id].latest.top_id != id:
            del self._records[id]

    def include(self, write: Write) -> None:
        """Make a write part of the next save's transaction."""
        self._writes.append(write)

    async def wait_for_variables(self, session: Session) -> None:
        await session.wait_for_snapshot()

    def save_soon(self) -> None:
        if threading.get_ident() != self._thread:
            with suppress(RuntimeError):  # an abandoned thread can outlive the loop
                anyio.from_thread.run_sync(self.save_soon, token=self._loop)
        elif not self._abandoned:
            self._due = min(self._due, anyio.current_time() + _SECONDS_FOR_ANOTHER_SAVE)
            if not self._timer:
                self._timer = anyio.CancelScope()
                self._spawn(partial(self._save_when_due, self._timer))

    async def _save_when_due(self, timer: anyio.CancelScope) -> None:
        with timer:
            while self._due < math.inf:
                await anyio.sleep_until(self._due)
                if self._due <= anyio.current_time():
                    self._due = math.inf
                    with suppress(StoreError):  # the next step's save will raise it
                        await self.save()
        self._timer = None

    async def save(self) -> None:
        """Write all that has been noted, in one transaction.

        Callers that arrive while a save is under way wait for it, and then share one transaction.
        """
        next_to_begin = self._saves_begun + 1
        async with self._one_at_a_time:
            notes = (self._noted, self._changed, self._refunded, self._writes)
            if self._abandoned or self._last_saved >= next_to_begin or not any(notes):
                return
            self._saves_begun += 1
            self._due = math.inf
            scopes = list(dict.fromkeys(self._noted.popleft() for _ in range(len(self._noted))))
            changed, self._changed = self._changed, {}
            refunded, self._refunded = self._refunded, {}
            writes, self._writes = self._writes, []
            try:
                await self._write(scopes, changed, refunded, writes)
            except BaseException:
                self._noted.extendleft(scopes)
                self._changed = changed | self._changed
                self._refunded |= refunded
                self._writes = writes + self._writes
                raise
            self._last_saved = self._saves_begun

    async def refresh(self, candidates: Iterable[Ledger]) -> None:
        if shared := [ledger for ledger in candidates if ledger.elsewhere is not None]:
            shares = [(ledger.key, self._share(ledger).id) for ledger in shared]
            sums = await self.database.read(partial(_spent_by_others, shares=shares))
            for ledger, spent in zip(shared, sums, strict=True):
                ledger.elsewhere = spent

    async def claim(
        self, id: str, agent: str, top_id: str, *, even_if_owned: bool
    ) -> Checkpoint | None:
        def take(transaction: Transaction) -> Checkpoint | Literal["in use"] | None:
            if is_root := id == self.root_id(top_id):
                # A run that has just been deleted must not begin again under its old id.
                runs.root_row(transaction, id, lock=True)
            step = conversations.take(transaction, id, agent, self.claim_id, even_if_owned)
            if is_root and step != "in use" and (labels := self._options.keywords.get("labels")):
                listing.add_labels(transaction, id, labels)
            return step

        self._has_claims = True
        if (step := await self.database.write(take)) == "in use":
            await anyio.sleep(_SECONDS_FOR_AN_OWNER_TO_DIE)
            step = await self.database.write(take)
        if step == "in use":
            raise ConversationBusy(
                f"{id} is in use: it has a live owner, here or in another process. "
                "Stop that chat or close its orchestrator first, or wait with `resume(wait=...)`."
            )
        if step:
            step = replace(step, top_id=top_id)
            self._records[id] = _Record(id, step, step)
        return step

    async def stored_tree(self, node_id: str) -> Node:
        """Read the stored trace below a node, as the children of a placeholder node."""
        return await self.database.read(lambda tx: traces.tree_below(tx, node_id))

    async def stored_children(self, node_id: str) -> list[Node]:
        return (await self.stored_tree(node_id)).children

    async def unanswered(self, checkpoint: Checkpoint) -> dict[str, Node]:
        run, agents = self.root_id(checkpoint.top_id), checkpoint.sub_agents
        find = partial(traces.unanswered, run=run, agents=agents)
        return await self.database.read(find) if agents else {}

    def record_reported(self, unanswered: dict[str, Node]) -> None:
        if unanswered:
            self.include(partial(traces.mark_ended, ended=unanswered))

    def abandon(self) -> None:
        """Stop writing, as if this process had died. The caller must cancel the run at once."""
        self._abandoned = True
        if self._timer:
            self._timer.cancel()

    async def release(self) -> None:
        self.abandon()
        if self._has_claims:
            self._has_claims = False
            last = saves.Save(self.claim_id, self._options, releases=True)
            try:
                with anyio.CancelScope(shield=True):
                    await self.database.write_in_a_batch(saves.write, last)
            except BaseException as error:
                self.database.write_soon(partial(saves.write, saves=[last]))
                if not isinstance(error, StoreError):
                    raise

    def _record(self, id: str, checkpoint: Checkpoint) -> None:
        record = self._changed[id] = self._records.setdefault(id, _Record(id, checkpoint))
        record.latest = checkpoint

    def _share(self, ledger: Ledger) -> _Share:
        return self._shares.setdefault(ledger, _Share())

    async def _write(
        self,
        scopes: list[RecordedScope],
        changed: dict[str, _Record],
        refunded: dict[Ledger, str],
        writes: list[Write],
    ) -> None:
        # Each top conversation is written even if it has not changed, because that write fails if
        # another run has taken the conversation over.
        tops = {scope.top_id for scope in scopes} | {
            record.latest.top_id for record in changed.values()
        }
        tops.update(refunded.values())
        records = {id: self._records[id] for id in sorted(tops)} | changed
        steps = [
            saves.Step(
                id, self.root_id(r.latest.top_id), r.latest, r.written, r.in_doubt, dict(r.calls)
            )
            for id, r in records.items()
        ]
        rows = [
            traces.row_for(scope, self.root_id(scope.top_id), self.claim_id) for scope in scopes
        ]
        charged = {ledger: scope.top_id for scope in scopes for ledger in scope.ledgers}
        spent = self._spent(charged | refunded)
        save = saves.Save(self.claim_id, self._options, steps, rows, [x[2] for x in spent], writes)

        self._has_claims = True
        for record in records.values():
            record.in_doubt = True
        for share, _, _ in spent:
            share.written = None
        await self.database.write_in_a_batch(saves.write, save)
        for record, step in zip(records.values(), steps, strict=True):
            record.written, record.in_doubt = step.latest, False
            for call, written in step.calls.items():
                if record.calls[call] is written:
                    del record.calls[call]
        for share, amounts, _ in spent:
            share.written = amounts

    def _spent(self, top_ids: dict[Ledger, str]) -> list[tuple[_Share, Spent, dict[str, Any]]]:
        """Return the share, amounts and row of each of these ledgers that has changed."""
        roots = {ledger: self.root_id(top_id) for ledger, top_id in top_ids.items()}
        return [
            (share, spent, {"ledger": ledger.key, "share": share.id, "run": run, **spent._asdict()})
            for ledger, run in roots.items()
            if ledger.limited
            and (spent := ledger.spent_here()) != (share := self._share(ledger)).written
        ]


def checkpointer_of(run: RunServices) -> StoreCheckpointer:
    """Return the checkpointer of a run that is known to have a store."""
    assert isinstance(run.checkpointer, StoreCheckpointer)
    return run.checkpointer


def _spent_by_others(transaction: Transaction, shares: Sequence[tuple[str, str]]) -> list[Spent]:
    """For each pair of a ledger's key and a share's id, sum that ledger's other shares."""
    keys, mine = zip(*shares, strict=True)
    sums = (func.sum(spending.c[name]) for name in Spent._fields)
    query = select(spending.c.ledger, *sums).group_by(spending.c.ledger)
    rows = transaction.execute(
        query.where(spending.c.ledger.in_(keys), spending.c.share.not_in(mine))
    )
    found = {
        key: Spent(int(calls), int(tokens), cost, time) for key, calls, tokens, cost, time in rows
    }
    return [found.get(key, Spent()) for key in keys]
