"""The index by which runs are found: by label and state, in the order of their last turns.

A run has a row for each label, and one with an empty label. Each row repeats the run's state and
time, so that a page is one range of an index however many runs there are.
"""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, bindparam, exists, func, select, tuple_, update

from orchestrator._records.approvals import AWAITING_APPROVAL
from orchestrator._records.trace import INTERRUPTED
from orchestrator._store.tables import conversations, listing
from orchestrator._store.transaction import Transaction

NO_TURN, QUEUED, RUNNING, PAUSED = "no turn", "queued", "running", "paused"

_EVERY_RUN = ("", "")
_ROWS_TO_COUNT = 2000
_SET_STATE = update(listing).where(listing.c.run == bindparam("the_run"))


class Position(NamedTuple):
    """A place in the order of runs."""

    updated: float
    id: str = ""


class IndexEntry(NamedTuple):
    updated: float
    labels: dict[str, str]


def begin(transaction: Transaction, labels_by_run: Mapping[str, Mapping[str, str]]) -> None:
    """List runs that have had no turn, each under its labels."""
    now, each = time.time(), labels_by_run.items()
    transaction.add(listing, [r for run, labels in each for r in _rows(run, labels, NO_TURN, now)])


def add_labels(transaction: Transaction, run: str, labels: Mapping[str, str]) -> None:
    query = select(listing.c.state, listing.c.updated).where(listing.c.run == run)
    state, updated = transaction.execute(query.limit(1)).first() or (NO_TURN, time.time())
    transaction.add(listing, _rows(run, labels, state, updated))


def _rows(run: str, labels: Mapping[str, str], state: str, updated: float) -> list[dict[str, Any]]:
    return [
        {"run": run, "name": name, "value": value, "state": state, "updated": updated}
        for name, value in [_EVERY_RUN, *labels.items()]
    ]


def set_states(transaction: Transaction, states: Mapping[str, str]) -> None:
    """Record the states that runs would have with no live owner, since a crash writes nothing."""
    now = time.time()
    rows = [{"the_run": run, "state": state_for(s), "updated": now} for run, s in states.items()]
    transaction.for_each(_SET_STATE, rows)


def state_for(error_or_status: str) -> str:
    return PAUSED if error_or_status == AWAITING_APPROVAL else error_or_status


def entries(transaction: Transaction, runs: Sequence[str]) -> dict[str, IndexEntry]:
    labels: dict[str, dict[str, str]] = defaultdict(dict)
    found = {}
    query = select(listing).where(listing.c.run.in_(runs))
    for row in sorted(transaction.execute(query), key=lambda row: row.name):
        found[row.run] = IndexEntry(row.updated, labels[row.run])
        if row.name:
            labels[row.run][row.name] = row.value
    return found


def candidates(
    transaction: Transaction,
    labels: Mapping[str, str],
    state: str | None,
    before: Position | None,
    limit: int,
) -> list[Position]:
    """Find the latest runs that have these labels, and that may be in this state.

    Whether a run that has not ended is running depends on its owner, which the caller checks.
    """

    def rows_of(label: tuple[str, str]) -> list[ColumnElement[bool]]:
        where = [listing.c.name == label[0], listing.c.value == label[1]]
        if state == RUNNING:
            owned = select(conversations.c.id).where(conversations.c.claim > "")
            where += [listing.c.state.in_([INTERRUPTED, QUEUED]), listing.c.run.in_(owned)]
        elif state is not None:
            where.append(listing.c.state == state)
        if before:
            where.append(tuple_(listing.c.updated, listing.c.run) < tuple(before))
        return where

    def size(label: tuple[str, str]) -> int:
        some = select(listing.c.run).where(*rows_of(label)).limit(_ROWS_TO_COUNT).subquery()
        return transaction.execute(select(func.count()).select_from(some)).scalar_one()

    # The rarest label's rows are read, and each is checked for the other labels.
    wanted = list(labels.items()) or [_EVERY_RUN]
    rarest, *others = sorted(wanted, key=size) if len(wanted) > 1 else wanted
    # Few runs are running. The sum stops SQLite from reading all the others to save sorting them.
    updated = listing.c.updated + 0 if state == RUNNING else listing.c.updated
    query = (
        select(listing.c.updated, listing.c.run)
        .where(*rows_of(rarest), *(_has(*label) for label in others))
        .order_by(updated.desc(), listing.c.run.desc())
    )
    return [Position(*row) for row in transaction.execute(query.limit(limit))]


def _has(name: str, value: str) -> Any:
    other = listing.alias()
    return exists().where(
        other.c.run == listing.c.run, other.c.name == name, other.c.value == value
    )
