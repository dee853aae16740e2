"""Lists, reads and deletes stored runs."""

from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import Row, bindparam, select

from orchestrator._records.errors import ConfigError, ConversationBusy
from orchestrator._records.summary import ConversationSummary
from orchestrator._records.trace import INTERRUPTED, Node
from orchestrator._store import calls, conversations, listing, logs, tables, traces
from orchestrator._store.listing import NO_TURN, PAUSED, QUEUED, RUNNING, Position
from orchestrator._store.transaction import Transaction

_turns = tables.nodes.alias()
_LAST_TURN = (
    select(_turns.c.id)
    .where(_turns.c.parent == tables.conversations.c.id)
    .order_by(_turns.c.started.desc())
    .limit(1)
    .scalar_subquery()
)
_LAST_TURNS = (
    select(tables.nodes)
    .join_from(tables.conversations, tables.nodes, tables.nodes.c.id == _LAST_TURN)
    .where(tables.conversations.c.id.in_(bindparam("runs", expanding=True)))
)


def root_row(transaction: Transaction, id: str, *, lock: bool = False) -> Row[Any]:
    """Return a root agent's conversation row. Any other id is a `ConfigError`."""
    if not (row := conversations.find(transaction, id, lock=lock)):
        raise ConfigError(
            f"the store at {transaction.store} has no conversation {str(id)[:100]!r}: "
            "see `orchestrator runs list`"
        )
    if row.run != id:
        raise ConfigError(f"{id} is a sub-agent, which goes with its root: use {row.run}")
    return row


def page(
    transaction: Transaction,
    labels: Mapping[str, str],
    state: str | None,
    before: Position | None,
    limit: int,
) -> list[ConversationSummary]:
    """Return the latest runs that have these labels and this state."""
    if state is not None and not (isinstance(state, str) and state.isprintable()):
        raise ConfigError(f'state must be a name, such as "paused" or "ok", not {state!r}')
    found: list[ConversationSummary] = []
    while len(found) < limit:
        batch = listing.candidates(transaction, labels, state, before, limit)
        read = summaries(transaction, [each.id for each in batch])
        found += [each for each in read if state in (None, each.state)]
        if len(batch) < limit:
            break
        before = batch[-1]
    return found[:limit]


def summaries(transaction: Transaction, ids: Sequence[str]) -> list[ConversationSummary]:
    """Describe these runs in order, but for any that another process has just deleted."""
    table = tables.conversations
    query = select(table.c.id, table.c.agent, table.c.claim).where(table.c.id.in_(ids))
    rows = {row.id: row for row in transaction.execute(query)}
    usage, submitted = traces.usage_of(transaction, ids), calls.listed(transaction, ids)
    live, pending = conversations.live_claims(transaction, *ids), logs.pending_of(transaction, ids)
    turns, entries = _last_turns(transaction, ids, live), listing.entries(transaction, ids)
    found = []
    for id in ids:
        if (row := rows.get(id)) and (entry := entries.get(id)):
            in_use, waiting = row.claim in live, pending.get(id, [])
            state, task = _state(turns.get(id), submitted.get(id), in_use, bool(waiting))
            found.append(
                ConversationSummary(
                    id,
                    row.agent,
                    state,
                    in_use,
                    entry.updated,
                    usage[id],
                    task,
                    entry.labels,
                    waiting,
                )
            )
    return found


def update_listing(transaction: Transaction, has_pending: Mapping[str, bool]) -> None:
    """List runs under their present states. Each is given with whether it has pending requests."""
    if not (ids := list(has_pending)):
        return
    turns = _last_turns(transaction, ids, live=set())
    # Only a run that a worker has taken, or is yet to take, can have a call.
    may_have_calls = [id for id in ids if id not in turns or "worker" in turns[id].details]
    submitted = calls.listed(transaction, may_have_calls) if may_have_calls else {}
    states = {id: _state(turns.get(id), submitted.get(id), False, has_pending[id]) for id in ids}
    listing.set_states(transaction, {id: state for id, (state, _) in states.items()})


def delete(transaction: Transaction, id: str) -> None:
    """Delete a run, and with it every row that belongs to it."""
    root_row(transaction, id, lock=True)  # so that nobody claims it after the check
    if conversations.live_claims(transaction, id):
        raise ConversationBusy(
            f"{id} is in use: it has a live owner, here or in another process. "
            "Stop that chat or cancel that run before you delete it."
        )
    conversations.remove(transaction, id)


def delete_idle(transaction: Transaction, ids: Sequence[str], since: float) -> int:
    """Delete those of these runs that nobody has used since a time, and say how many they were."""
    deleted = 0
    for id in ids:
        row = conversations.find(transaction, id, lock=True)
        if row and row.updated < since and not conversations.live_claims(transaction, id):
            conversations.remove(transaction, id)
            deleted += 1
    return deleted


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


def _state(
    turn: Node | None, call: calls.Listed | None, in_use: bool, has_pending: bool
) -> tuple[str, str]:
    """Return a run's state and its last task. `call` is the one that submitted it."""
    was_resumed = turn and "worker" not in turn.details
    if call and not was_resumed:
        if call.waits:
            return RUNNING if in_use else QUEUED, call.task
        return listing.state_for(call.error or "ok"), call.task
    if not turn:
        return NO_TURN, ""
    state = listing.state_for(turn.error or turn.status)
    # A reply that was cancelled, or a message that was refused, leaves the requests pending.
    return PAUSED if has_pending and state not in (RUNNING, INTERRUPTED) else state, turn.input


def _last_turns(transaction: Transaction, runs: Sequence[str], live: set[str]) -> dict[str, Node]:
    rows = transaction.execute(_LAST_TURNS, {"runs": runs})
    return {row.run: traces.node_from(row, live) for row in rows}
