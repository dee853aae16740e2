"""Reads the summaries and traces of stored runs."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import Row, select

from orchestrator._records.approvals import AWAITING_APPROVAL
from orchestrator._records.errors import ConfigError
from orchestrator._records.trace import Node, Usage
from orchestrator._store import calls, conversations, tables, traces
from orchestrator._store.transaction import Transaction

PAUSED = "paused"


@dataclass(frozen=True)
class Summary:
    id: str
    agent: str
    state: str
    """The state of the last turn, `paused`, `queued` if it waits for a worker, or `no turn`."""
    in_use: bool
    updated: float
    usage: Usage
    task: str
    """The task of the last turn."""


def root_row(transaction: Transaction, id: str) -> Row[Any]:
    """Return a root agent's conversation row. Any other id is a `ConfigError`."""
    if not (row := conversations.find(transaction, id)):
        raise ConfigError(
            f"the store at {transaction.store} has no conversation {str(id)[:100]!r}: "
            "see `orchestrator runs list`"
        )
    if row.run != id:
        raise ConfigError(f"{id} is a sub-agent, which goes with its root: use {row.run}")
    return row


def latest(transaction: Transaction, limit: int) -> list[Summary]:
    table = tables.conversations
    query = select(table).where(table.c.id == table.c.run).order_by(table.c.updated.desc())
    return summaries(transaction, list(transaction.execute(query.limit(limit))))


def summaries(transaction: Transaction, rows: list[Row[Any]]) -> list[Summary]:
    ids = [row.id for row in rows]
    usage, submitted = traces.usage_of(transaction, ids), calls.listed(transaction, ids)
    live = conversations.live_claims(transaction, *ids)
    found = []
    for row in rows:
        turn, in_use = _last_turn(transaction, row.id, live), row.claim in live
        state, task = (turn.error or turn.status, turn.input) if turn else ("no turn", "")
        was_resumed = turn and "worker" not in turn.details
        if (call := submitted.get(row.id)) and not was_resumed:
            task = call.task
            state = ("running" if in_use else "queued") if call.waits else call.error or "ok"
        state = PAUSED if state == AWAITING_APPROVAL else state
        found.append(Summary(row.id, row.agent, state, in_use, row.updated, usage[row.id], task))
    return found


def trace_of(transaction: Transaction, id: str) -> Node:
    """Return a run's trace: its turn if it has only one, and otherwise a group of its turns."""
    run = traces.tree_below(transaction, id, name=id)
    if len(turns := run.children) == 1:
        turns[0].parent = None
        return turns[0]
    if turns:
        last = turns[-1]
        run.trace_id, run.status, run.error = last.trace_id, last.status, last.error
        run.started, run.ended = turns[0].started, last.ended
    else:
        run.ended = run.started = root_row(transaction, id).updated
    return run


def _last_turn(transaction: Transaction, run: str, live: set[str]) -> Node | None:
    nodes = tables.nodes
    query = select(nodes).where(nodes.c.parent == run).order_by(nodes.c.started.desc())
    row = transaction.execute(query.limit(1)).first()
    return traces.node_from(row, live) if row else None
