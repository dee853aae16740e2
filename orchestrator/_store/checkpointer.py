"""The `Checkpointer` of a run that has a store."""

import secrets
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple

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
from orchestrator._store.database import Write
from orchestrator._store.group_commit import GroupCommit
from orchestrator._store.tables import spending
from orchestrator._store.transaction import Transaction
from sandbox.embedding import Session

# A server takes a moment to notice that a killed process's connection has closed.
_SECONDS_FOR_AN_OWNER_TO_DIE = 0.2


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


class _Notes(NamedTuple):
    """What has happened since the last save began."""

    scopes: list[RecordedScope]
    changed: dict[str, _Record]
    refunded: dict[Ledger, str]
    writes: list[Write]


class _SaveUnderWay(NamedTuple):
    notes: _Notes
    steps: list[tuple[_Record, saves.ConversationSave]]
    spent: list[tuple[_Share, Spent, dict[str, Any]]]
    releases: bool


class StoreCheckpointer(Checkpointer):
    """Collects notes of what a run does, and writes them in one transaction at each `save`."""

    is_durable = True

    def __init__(
        self,
        commits: GroupCommit,
        options: StoredOptions,
        part_of: str,
        closing: threading.Event,
        spawn: Spawn,
    ) -> None:
        self.claim_id = secrets.token_hex(12)
        """The token that marks the conversations that this run owns."""
        self.database = commits.database
        self._commits = commits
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
        self._under_way: _SaveUnderWay | None = None
        self._thread, self._loop = threading.get_ident(), anyio.lowlevel.current_token()
        self._abandoned = False
        self._has_claims = False
        self._is_releasing = False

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
            self._commits.save_soon(self, self._spawn)

    async def save(self) -> None:
        if self._has_unsaved_notes:
            await self._commits.save(self)

    @property
    def _has_unsaved_notes(self) -> bool:
        notes = (self._noted, self._changed, self._refunded, self._writes, self._under_way)
        return any(notes) and not self._abandoned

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

    async def release(self, *, save: bool = False) -> None:
        if not (must_save := save and self._has_unsaved_notes):
            self.abandon()
        self._is_releasing = True
        try:
            if must_save or self._has_claims:
                with anyio.CancelScope(shield=True):
                    await self._commits.save(self)
        except BaseException as error:
            self.database.write_soon(lambda tx: conversations.release(tx, self.claim_id))
            if must_save or not isinstance(error, StoreError):
                raise
        finally:
            self._note_released()

    def _note_released(self) -> None:
        self._abandoned, self._has_claims, self._is_releasing = True, False, False

    def _record(self, id: str, checkpoint: Checkpoint) -> None:
        record = self._changed[id] = self._records.setdefault(id, _Record(id, checkpoint))
        record.latest = checkpoint

    def _share(self, ledger: Ledger) -> _Share:
        return self._shares.setdefault(ledger, _Share())

    def begin_save(self) -> saves.RunSave | None:
        if self._has_unsaved_notes:
            scopes = list(dict.fromkeys(self._noted.popleft() for _ in range(len(self._noted))))
            notes = _Notes(scopes, self._changed, self._refunded, self._writes)
            self._changed, self._refunded, self._writes = {}, {}, []
        elif self._is_releasing:
            notes = _Notes([], {}, {}, [])
        else:
            return None
        try:
            return self._save_of(notes)
        except BaseException:
            self._put_back(notes)
            raise

    def end_save(self, is_written: bool) -> None:
        ended, self._under_way = self._under_way, None
        assert ended
        if not is_written:
            self._put_back(ended.notes)
        elif ended.releases:
            self._note_released()
        for record, step in ended.steps:
            record.in_doubt = not is_written
            if is_written:
                record.written = step.latest
                for call, written in step.calls.items():
                    if record.calls[call] is written:
                        del record.calls[call]
        for share, amounts, _ in ended.spent:
            share.written = amounts if is_written else None

    def _put_back(self, notes: _Notes) -> None:
        self._noted.extendleft(notes.scopes)
        self._changed = notes.changed | self._changed
        self._refunded |= notes.refunded
        self._writes = notes.writes + self._writes

    def _save_of(self, notes: _Notes) -> saves.RunSave:
        scopes, changed, refunded, writes = notes
        # Each top conversation is written even if it has not changed, because that write fails if
        # another run has taken the conversation over.
        tops = {scope.top_id for scope in scopes} | {
            record.latest.top_id for record in changed.values()
        }
        tops.update(refunded.values())
        records = {id: self._records[id] for id in sorted(tops)} | changed
        steps = [
            saves.ConversationSave(
                id, self.root_id(r.latest.top_id), r.latest, r.written, r.in_doubt, dict(r.calls)
            )
            for id, r in records.items()
        ]
        rows = [
            traces.row_for(scope, self.root_id(scope.top_id), self.claim_id) for scope in scopes
        ]
        charged = {ledger: scope.top_id for scope in scopes for ledger in scope.ledgers}
        spent = self._spent(charged | refunded)
        written, releases = list(zip(records.values(), steps, strict=True)), self._is_releasing
        self._under_way, self._has_claims = _SaveUnderWay(notes, written, spent, releases), True
        amounts = [row for _, _, row in spent]
        return saves.RunSave(self.claim_id, self._options, steps, rows, amounts, writes, releases)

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
