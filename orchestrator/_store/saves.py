"""Writes the saves of any number of runs in one transaction."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from orchestrator._core.tree.checkpoints import CallRecord, Checkpoint, StoredOptions
from orchestrator._store import attachments, conversations, logs, runs
from orchestrator._store.changes import RowChanges
from orchestrator._store.database import Write
from orchestrator._store.tables import nodes, spending
from orchestrator._store.transaction import Transaction


class ConversationSave(NamedTuple):
    """One conversation's part of a save."""

    id: str
    run: str
    latest: Checkpoint
    written: Checkpoint | None
    in_doubt: bool
    """Whether a save that failed may have written a later checkpoint than `written`."""
    calls: Mapping[str, CallRecord | None]
    """The records of its calls that have changed."""


@dataclass(slots=True)
class RunSave:
    """What one checkpointer writes at once. The run goes on meanwhile, so none of it may change."""

    claim: str
    options: StoredOptions
    steps: Sequence[ConversationSave] = ()
    nodes: Sequence[dict[str, Any]] = ()
    spending: Sequence[dict[str, Any]] = ()
    writes: Sequence[Write] = ()
    releases: bool = False
    """Whether it gives up the conversations that are held under `claim`."""


def write(transaction: Transaction, saves: Sequence[RunSave]) -> None:
    steps = [(save, step) for save in saves for step in save.steps]
    # Those that are there come first, since that finds out whether a run has been taken over.
    conversations.advance(transaction, [(s.id, of.claim, s.latest) for of, s in steps if s.written])
    new = [
        conversations.New(step.id, step.run, step.latest, save.options, save.claim)
        for save, step in steps
        if not step.written
    ]
    if new and not conversations.add(transaction, new):  # a save that was in doubt had added some
        conversations.advance(transaction, [(n.id, n.claim or "", n.step) for n in new])
    changes = RowChanges()
    for _, step in steps:
        _note(changes, step)
    for save in saves:
        changes.put(nodes, save.nodes)
        changes.put(spending, save.spending)
    changes.apply(transaction)
    for extra in (each for save in saves for each in save.writes):
        extra(transaction)
    listed = {
        step.id: bool(step.latest.pending) for save, step in steps if _may_change_state(save, step)
    }
    runs.update_listing(transaction, listed)
    conversations.release(transaction, *(save.claim for save in saves if save.releases))


def _note(changes: RowChanges, step: ConversationSave) -> None:
    id, latest, written = step.id, step.latest, step.written
    conversations.write_messages(changes, id, latest, written)
    # After a save that failed, it is not known what the other tables hold.
    known = None if step.in_doubt else written or Checkpoint("", "")
    if not (known and latest.variables == known.variables):
        conversations.write_variables(changes, id, latest)
    attachments.write(changes, id, latest, known)
    logs.write(changes, id, latest, known)
    logs.write_records(changes, id, step.calls)


def _may_change_state(save: RunSave, step: ConversationSave) -> bool:
    """Say whether the step is a root agent's, and its run may now be listed under another state."""
    if step.id != step.run:
        return False
    if bool(step.latest.pending) != bool(step.written and step.written.pending):
        return True
    # An extra write may remove the placeholder of a turn.
    return bool(save.writes) or any(row["parent"] == step.id for row in save.nodes)
