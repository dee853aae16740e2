"""What passes between a caller and a worker: a request, its events and its reply.

They go through the store because they are too large for Temporal.
"""

import json
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Delete, Row, Update, delete, func, insert, select, update

from orchestrator._records.errors import StoreError
from orchestrator._store import conversations, listing
from orchestrator._store.tables import calls, events
from orchestrator._store.transaction import Transaction

_UNANSWERED = calls.c.reply.is_(None)


class Taken(NamedTuple):
    """What a worker learns when it takes a call."""

    request: bytes
    seconds_left: float
    seconds_spent: float
    """The time since the first worker took the call."""
    times: int
    """How many times a worker has taken the call, including this time."""


class Closed(NamedTuple):
    """The result of answering or removing a call."""

    worker: str | None
    """The private queue of the last worker that took the call, if any did."""


class Listed(NamedTuple):
    """What a list of runs shows about a submitted call."""

    task: str
    waits: bool
    error: str | None


class Posting(NamedTuple):
    """A call that is ready to be written to the store."""

    agent: str
    request: bytes
    task: str
    """The preview of the task, as a trace shows it."""


def post(transaction: Transaction, id: str, run: str, posting: Posting, seconds: float) -> None:
    # An agent takes one turn at a time, so an earlier call to it was left by a caller that has
    # died. It is deleted so that no worker takes it again.
    transaction.execute(delete(calls).where(calls.c.agent == posting.agent))
    deadline = transaction.now() + seconds if seconds < math.inf else None
    row = {"id": id, "run": run, "deadline": deadline, "takes": 0, **posting._asdict()}
    transaction.execute(insert(calls), row | {"task": json.dumps(posting.task)})
    if id == run:
        listing.set_states(transaction, {run: listing.QUEUED})


def take(transaction: Transaction, id: str, worker: str) -> Taken | None:
    """Assign a call to a worker. Return `None` if the call has been answered or removed."""
    now = transaction.now()
    wanted = update(calls).where(calls.c.id == id, calls.c.request.is_not(None))
    mine = wanted.values(
        worker=worker, taken=func.coalesce(calls.c.taken, now), takes=calls.c.takes + 1
    )
    if row := transaction.execute(mine.returning(calls)).first():
        return Taken(row.request, (row.deadline or math.inf) - now, now - row.taken, row.takes)
    return None


def answer(transaction: Transaction, id: str, reply: bytes, error: str | None) -> Closed | None:
    """Store the reply to a call. Only the first reply counts, and a later one returns `None`."""
    # A submitted run has its call's id. It is locked before the call, as in a worker's save.
    is_submitted = conversations.find(transaction, id, lock=True)
    unanswered = update(calls).where(calls.c.id == id, _UNANSWERED)
    closed = _close(transaction, unanswered.values(reply=reply, error=error, request=None))
    if closed and is_submitted:
        listing.set_states(transaction, {id: error or "ok"})
    return closed


def remove(transaction: Transaction, id: str) -> Closed | None:
    """Delete a call. Return `None` if there was no such call."""
    return _close(transaction, delete(calls).where(calls.c.id == id))


def leave(transaction: Transaction, id: str) -> Closed | None:
    """Mark a call that a worker has taken as left, for `take_over` to find. Delete any other."""
    untaken = delete(calls).where(calls.c.id == id, calls.c.worker.is_(None))
    taken = update(calls).where(calls.c.id == id).values(request=None)
    return _close(transaction, untaken) or _close(transaction, taken)


def _close(transaction: Transaction, change: Update | Delete) -> Closed | None:
    row = transaction.execute(change.returning(calls.c.worker)).first()
    return Closed(row.worker) if row else None


def find(transaction: Transaction, id: str) -> Row[Any, Any]:
    query = select(calls.c.reply, calls.c.worker).where(calls.c.id == id)
    if row := transaction.execute(query).first():
        return row
    raise StoreError(f"the call {id} has been deleted from the store")


def take_over(transaction: Transaction, agent: str) -> Row[Any, Any] | None:
    """End the call to an agent that an earlier caller left. If it was answered, return its row.

    A worker that is still at work on it loses the agent. Otherwise it could finish the turn after
    this, when there is no call to hold its reply.
    """
    # A worker's save locks the conversation before the call, so this takes them in the same order.
    conversation = conversations.find(transaction, agent, lock=True)
    closed = _close(transaction, delete(calls).where(calls.c.agent == agent, _UNANSWERED))
    if closed and conversation and conversation.claim:
        conversations.release(transaction, conversation.claim)
    query = select(calls.c.id, calls.c.reply).where(calls.c.agent == agent)
    return transaction.execute(query).first()


def listed(transaction: Transaction, ids: Sequence[str]) -> dict[str, Listed]:
    query = select(calls.c.id, calls.c.task, _UNANSWERED, calls.c.error)
    rows = transaction.execute(query.where(calls.c.id.in_(ids)))
    return {id: Listed(json.loads(task), waits, error) for id, task, waits, error in rows}


def waiting(transaction: Transaction, ids: Sequence[str]) -> set[str]:
    """Return the ids, among those given, of the calls whose callers wait for a reply."""
    query = select(calls.c.id).where(calls.c.id.in_(ids), calls.c.request.is_not(None))
    return set(transaction.execute(query).scalars())


def is_unanswered(transaction: Transaction, id: str) -> bool:
    """Unlike `waiting`, this counts a call that its caller has left, for whoever resumes it."""
    return bool(transaction.execute(select(_UNANSWERED).where(calls.c.id == id)).scalar())


def add_events(transaction: Transaction, call: str, take: int, position: int, batch: bytes) -> None:
    if waiting(transaction, [call]):
        row = {"call": call, "take": take, "position": position, "batch": batch}
        transaction.execute(insert(events), row)


def with_events(transaction: Transaction, call_ids: Collection[str]) -> list[str]:
    query = select(events.c.call).where(events.c.call.in_(call_ids)).distinct()
    return list(transaction.execute(query).scalars())


def take_events(transaction: Transaction, call_ids: Collection[str]) -> list[tuple[str, bytes]]:
    """Remove the batches of these calls, and return them in order, each with its call's id."""
    taking = delete(events).where(events.c.call.in_(call_ids)).returning(events)
    rows = sorted(transaction.execute(taking), key=lambda row: (row.take, row.position))
    return [(row.call, row.batch) for row in rows]
