"""The events of a queued call, on their way from the worker to the caller."""

from collections.abc import Collection

from sqlalchemy import delete, insert, select

from orchestrator._store import calls
from orchestrator._store.tables import events
from orchestrator._store.transaction import Transaction


def add(transaction: Transaction, call: str, take: int, position: int, batch: bytes) -> None:
    if calls.waiting(transaction, [call]):
        row = {"call": call, "take": take, "position": position, "batch": batch}
        transaction.execute(insert(events), row)


def have_come_for(transaction: Transaction, call_ids: Collection[str]) -> list[str]:
    query = select(events.c.call).where(events.c.call.in_(call_ids)).distinct()
    return list(transaction.execute(query).scalars())


def take(transaction: Transaction, call_ids: Collection[str]) -> list[tuple[str, bytes]]:
    """Remove the batches of these calls, and return them in order, each with its call's id."""
    taking = delete(events).where(events.c.call.in_(call_ids)).returning(events)
    rows = sorted(transaction.execute(taking), key=lambda row: (row.take, row.position))
    return [(row.call, row.batch) for row in rows]
