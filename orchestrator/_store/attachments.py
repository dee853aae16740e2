"""Writes and reads a conversation's inputs and files. Each has a row, written when it changes.

A row's kind is "input" or "file" for what the sandbox has now, and "lasting input" or "lasting
file" for what the conversation was started with. A row of the kind "folder" or "lasting folder"
says that there is a folder, which may be empty, and "description" is what the model has yet to be
told. A "part" is a large variable or a DataFrame that the snapshot of the variables refers to.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeAlias

from sqlalchemy import delete, select

from orchestrator._core.tree.checkpoints import Checkpoint
from orchestrator._spec.reading.attachments import Attachments
from orchestrator._store.tables import attachments
from orchestrator._store.transaction import Transaction

_Rows: TypeAlias = dict[tuple[str, str], bytes | None]

_KEYS_AT_ONCE = 500


def write(transaction: Transaction, id: str, step: Checkpoint, written: Checkpoint | None) -> None:
    """Write what has changed since `written`. If that is `None`, replace all the rows."""
    rows, earlier = _rows(step), _rows(written) if written else {}
    own = delete(attachments).where(attachments.c.conversation == id)
    if written is None:
        transaction.execute(own)
    gone = [_key(*each) for each in earlier.keys() - rows.keys()]
    for first in range(0, len(gone), _KEYS_AT_ONCE):
        transaction.execute(own.where(attachments.c.key.in_(gone[first : first + _KEYS_AT_ONCE])))
    for (kind, name), data in rows.items():
        if (kind, name) not in earlier or earlier[kind, name] != data:
            row = {"key": _key(kind, name), "kind": kind, "name": json.dumps(name), "data": data}
            transaction.put(attachments, [row | {"conversation": id}])


def read_into(step: Checkpoint, transaction: Transaction, id: str) -> Checkpoint:
    """Return a checkpoint with its stored inputs and files filled in."""
    found: dict[str, dict[str, bytes]] = defaultdict(dict)
    query = select(attachments).where(attachments.c.conversation == id)
    # The lasting rows come first, because the others may refer to them.
    for row in sorted(transaction.execute(query), key=lambda row: row.data is None):
        name = json.loads(row.name)
        found[row.kind][name] = found[f"lasting {row.kind}"][name] if row.data is None else row.data
    lasting = Attachments(
        found["lasting input"],
        found["lasting file"] if found["lasting folder"] else None,
        found["description"].get("", b"").decode(),
    )
    return replace(
        step,
        variables=step.variables
        and step.variables._replace(inputs=found["input"], parts=found["part"]),
        files=found["file"] if found["folder"] else None,
        lasting=lasting,
    )


def _rows(step: Checkpoint) -> _Rows:
    lasting, rows = step.lasting, _Rows()

    def add(kind: str, now: Mapping[str, bytes], given: Mapping[str, bytes]) -> None:
        for name, data in given.items():
            rows[f"lasting {kind}", name] = data
        for name, data in now.items():
            rows[kind, name] = None if given.get(name) is data else data

    add("input", step.variables.inputs if step.variables else {}, lasting.inputs)
    add("part", step.variables.parts if step.variables else {}, {})
    add("file", step.files or {}, lasting.files or {})
    if step.files is not None:
        rows["folder", ""] = b""
    if lasting.files is not None:
        rows["lasting folder", ""] = b""
    if lasting.description:
        rows["description", ""] = lasting.description.encode()
    return rows


def _key(kind: str, name: str) -> str:
    return hashlib.sha256(json.dumps([kind, name]).encode()).hexdigest()
