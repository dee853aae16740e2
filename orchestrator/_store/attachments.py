"""Writes and reads a conversation's inputs and files. Each has a row, written when it changes.

A row's kind is "input" or "file" for what the sandbox has now, and "mount" for the record of a
mount's changes. A "part" is a large variable or a DataFrame that the snapshot refers to. A "lasting
input" is only the name of a variable that outlasts the others. A "folder" says that there is one,
which may be empty, and "description" is what the model has yet to be told.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from operator import attrgetter

from sqlalchemy import bindparam, delete, select

from orchestrator._core.tree.checkpoints import Checkpoint
from orchestrator._store.changes import RowChanges
from orchestrator._store.tables import attachments
from orchestrator._store.transaction import Transaction

_REMOVE_ALL = delete(attachments).where(attachments.c.conversation == bindparam("id"))
_REMOVE = _REMOVE_ALL.where(attachments.c.key == bindparam("the_key"))
_sources = attrgetter("variables", "files", "mounts", "input_names", "description")


def write(changes: RowChanges, id: str, step: Checkpoint, written: Checkpoint | None) -> None:
    """Write what has changed since `written`. If that is `None`, replace all the rows."""
    if written and _sources(step) == _sources(written):
        return
    rows, earlier = _rows(step), _rows(written) if written else {}
    if written is None:
        changes.remove(_REMOVE_ALL, id=id)
    for gone in earlier.keys() - rows.keys():
        changes.remove(_REMOVE, id=id, the_key=_key(*gone))
    for (kind, name), data in rows.items():
        if (kind, name) not in earlier or earlier[kind, name] != data:
            row = {"key": _key(kind, name), "kind": kind, "name": json.dumps(name), "data": data}
            changes.put(attachments, [row | {"conversation": id}])


def read_into(step: Checkpoint, transaction: Transaction, id: str) -> Checkpoint:
    """Return a checkpoint with its stored inputs and files filled in."""
    found: dict[str, dict[str, bytes]] = defaultdict(dict)
    query = select(attachments).where(attachments.c.conversation == id)
    for row in transaction.execute(query):
        found[row.kind][json.loads(row.name)] = row.data
    return replace(
        step,
        variables=step.variables
        and step.variables._replace(inputs=found["input"], parts=found["part"]),
        files=found["file"] if found["folder"] else None,
        mounts=found["mount"],
        input_names=frozenset(found["lasting input"]),
        description=found["description"].get("", b"").decode(),
    )


def _rows(step: Checkpoint) -> dict[tuple[str, str], bytes]:
    kinds: dict[str, Mapping[str, bytes]] = {
        "input": step.variables.inputs if step.variables else {},
        "part": step.variables.parts if step.variables else {},
        "file": step.files or {},
        "mount": step.mounts,
        "lasting input": dict.fromkeys(step.input_names, b""),
        "folder": {} if step.files is None else {"": b""},
        "description": {"": step.description.encode()} if step.description else {},
    }
    return {(kind, name): data for kind, rows in kinds.items() for name, data in rows.items()}


def _key(kind: str, name: str) -> str:
    return hashlib.sha256(json.dumps([kind, name]).encode()).hexdigest()
