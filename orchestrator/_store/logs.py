"""Writes and reads what a turn needs to resume: a log, its calls' records, and what is pending."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace

import msgspec
from msgspec import Raw
from sqlalchemy import bindparam, delete, select

from orchestrator._core.tree.checkpoints import CallRecord, Checkpoint, FinishedPart
from orchestrator._records.approvals import ApprovalRequest
from orchestrator._store.changes import RowChanges
from orchestrator._store.tables import call_records, conversations, log
from orchestrator._store.transaction import Transaction
from sandbox.embedding import Log, pack, to_plain, unpack

_PENDING = "pending"
"""The row, among the calls' records, that holds the conversation's pending requests."""
_WRAPPING = 3  # the levels of nesting that a record adds around a value
_REMOVE_LOG = delete(log).where(log.c.conversation == bindparam("id"))
_REMOVE_RECORD = delete(call_records).where(
    call_records.c.conversation == bindparam("id"), call_records.c.call == bindparam("the_call")
)


def write(changes: RowChanges, id: str, step: Checkpoint, written: Checkpoint | None) -> None:
    """Write what has changed since `written`. If that is `None`, replace all the rows."""
    now, before = step.log, written and written.log
    kept = before.length if now and before and now.id == before.id else 0
    if not kept and (before or not written):
        changes.remove(_REMOVE_LOG, id=id)
    if now:
        rows = [
            {"conversation": id, "position": position, "entry": now.entries[position]}
            for position in range(kept, now.length)
        ]
        changes.put(log, rows)
    if not written or (step.pending is not written.pending and (step.pending or written.pending)):
        _write_rows(changes, id, {_PENDING: encoded(step.pending) if step.pending else None})


def write_records(changes: RowChanges, id: str, records: Mapping[str, CallRecord | None]) -> None:
    rows = {call: _packed(record) if record else None for call, record in records.items()}
    _write_rows(changes, id, rows)


def read_into(step: Checkpoint, transaction: Transaction, id: str) -> Checkpoint:
    """Return a checkpoint with its log, its calls' records and its pending requests filled in."""
    query = select(log.c.entry).where(log.c.conversation == id).order_by(log.c.position)
    entries = list(transaction.execute(query).scalars())
    rows = transaction.execute(select(call_records).where(call_records.c.conversation == id))
    return replace(
        step,
        log=Log(secrets.token_hex(8), entries, len(entries)) if entries else None,
        calls={row.call: _unpacked(row.record) for row in rows if row.call != _PENDING},
        pending=pending_of(transaction, [id]).get(id, []),
    )


def pending_of(transaction: Transaction, ids: Sequence[str]) -> dict[str, list[ApprovalRequest]]:
    """Return the pending requests of each of these conversations that has any."""
    own = (call_records.c.conversation.in_(ids), call_records.c.call == _PENDING)
    rows = transaction.execute(select(call_records).where(*own))
    return {row.conversation: decoded(row.record) for row in rows}


def is_undecided(transaction: Transaction, run: str, call: str) -> bool:
    """Say whether a call anywhere in a run's tree still waits for a person's decision."""
    of_run = select(conversations.c.id).where(conversations.c.run == run)
    own = (call_records.c.conversation.in_(of_run), call_records.c.call == call)
    data = transaction.execute(select(call_records.c.record).where(*own)).scalar()
    return bool(data and not (record := _unpacked(data)).approved and not record.finished)


def encoded(requests: Sequence[ApprovalRequest]) -> bytes:
    """Encode requests. Each one's arguments have the limit on one value to themselves."""
    return msgspec.msgpack.encode([vars(r) | {"arguments": pack(r.arguments)} for r in requests])


def decoded(data: bytes) -> list[ApprovalRequest]:
    found = msgspec.msgpack.decode(data)
    return [ApprovalRequest(**each | {"arguments": unpack(each["arguments"])}) for each in found]


def _write_rows(changes: RowChanges, id: str, rows: Mapping[str, bytes | None]) -> None:
    for call, data in rows.items():
        if data is None:
            changes.remove(_REMOVE_RECORD, id=id, the_call=call)
        else:
            changes.put(call_records, [{"conversation": id, "call": call, "record": data}])


def _packed(record: CallRecord) -> bytes:
    try:
        plain = to_plain(record.finished, or_repr=True, outer_levels=_WRAPPING, dataframes=True)
        finished = pack(plain)
    except ValueError:  # it is too large. The record still keeps the call from being made again.
        finished = pack(None)
    return msgspec.msgpack.encode(vars(record) | {"finished": Raw(finished)})


def _unpacked(data: bytes) -> CallRecord:
    fields = unpack(data)
    finished = fields["finished"] and FinishedPart(*fields["finished"])
    return CallRecord(**fields | {"finished": finished})
