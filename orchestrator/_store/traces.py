"""Converts trace nodes to rows, and rebuilds traces from rows."""

import base64
import json
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import fields
from typing import Any

from sqlalchemy import Row, delete, func, select, update

from orchestrator._core.tree.checkpoints import RecordedScope
from orchestrator._records.folding import Folding, count_failures
from orchestrator._records.trace import (
    CUT_OFF,
    EXPOSED_BY,
    INTERRUPTED,
    NO_USAGE,
    WITHHELD,
    Node,
    Usage,
    merge_waits,
)
from orchestrator._store.conversations import live_claims
from orchestrator._store.tables import nodes
from orchestrator._store.transaction import Transaction
from sandbox import Image

_CONTENT = ("kind", "name", "trace_id", "input", "details", "error", "result", "output")
_USAGE = [field.name for field in fields(Usage)]
_encode = json.JSONEncoder(default=repr).encode


def row_for(scope: RecordedScope, run: str, claim: str) -> dict[str, Any]:
    assert scope.parent
    node, call = scope.node, scope.queued_call
    is_first_here = not scope.parent.top_id
    # The first node in this process goes under the call that it answers, or else under the run. A
    # call's id is the id of its node in the caller's process, or the run's id if it was submitted.
    above = (call or run) if is_first_here else scope.parent.node.id
    return {
        "id": node.id,
        "run": run,
        "parent": above,
        "position": 0 if is_first_here else scope.position,
        "on_worker": is_first_here and above != run,
        "claim": claim,
        "status": node.status,
        "started": node.started,
        "ended": node.ended,
        "content": _content(node),
        **{name: getattr(scope.own_usage, name) for name in _USAGE},
    }


def _content(node: Node) -> str:
    return _encode(content_of(node))


def content_of(node: Node) -> dict[str, Any]:
    """Return those fields of a node that have no column of their own."""
    content = {name: getattr(node, name) for name in _CONTENT}
    if node.images:
        content["images"] = [
            {"data": base64.b64encode(image.data).decode(), "media_type": image.media_type}
            for image in node.images
        ]
    return content


def node_with(content: dict[str, Any], **fields: Any) -> Node:
    """Build a node, with no parent yet, from what `content_of` gave and its other fields."""
    encoded = content.pop("images", ())
    images = [Image(base64.b64decode(each["data"]), each["media_type"]) for each in encoded]
    return Node(**content, **fields, images=images, parent=None)


def remove(transaction: Transaction, id: str) -> None:
    transaction.execute(delete(nodes).where(nodes.c.id == id))


def unanswered(transaction: Transaction, run: str, agents: Collection[str]) -> dict[str, Node]:
    """Find these agents' turns that were running or queued when their sender's process died."""
    query = select(nodes).where(nodes.c.run == run, nodes.c.status == "running", ~nodes.c.on_worker)
    live = live_claims(transaction, run)
    return {
        row.id: node
        for row in transaction.execute(query.order_by(nodes.c.started))
        if (node := node_from(row, live)).error and node.details.get("conversation") in agents
    }


def mark_ended(transaction: Transaction, ended: dict[str, Node]) -> None:
    for id, node in ended.items():
        row = update(nodes).where(nodes.c.id == id)
        transaction.execute(row.values(status=node.status, content=_content(node)))


def tree_below(transaction: Transaction, id: str, name: str = "") -> Node:
    """Build the stored trace below a node or a run, under a placeholder that has this name."""
    below = select(nodes.c.id).where(nodes.c.parent == id).cte(recursive=True)
    below = below.union_all(select(nodes.c.id).where(nodes.c.parent == below.c.id))
    query = select(nodes).join(below, nodes.c.id == below.c.id)
    rows = transaction.execute(query.order_by(nodes.c.position, nodes.c.started)).all()
    running = {row.run for row in rows if row.status == "running"}
    live = live_claims(transaction, *running) if running else set()
    children: dict[str, list[Row[Any]]] = defaultdict(list)
    for row in rows:
        children[row.parent].append(row)

    def filled(node: Node, id: str) -> Node:
        folder = Folding(node)
        for row in children[id]:
            child = filled(node_from(row, live), row.id)
            if child.error == INTERRUPTED and not child.ended:
                child.ended = max(each.ended or each.started for each in child.walk())
            node.usage += child.usage
            if row.on_worker:
                merge(child, into=node)
            else:
                child.parent = node
                folder.add(child)
        return node

    return filled(Node("group", name, "", None, 0, status="ok"), id)


def node_from(row: Row[Any], live: set[str]) -> Node:
    """Build a row's node. A running node is interrupted if its claim is not in `live`."""
    node = node_with(
        json.loads(row.content),
        id=row.id,
        started=row.started,
        ended=row.ended,
        status=row.status,
        usage=Usage(*(getattr(row, name) for name in _USAGE)),
    )
    if node.status == "running" and row.claim not in live:
        effect = f" {CUT_OFF}" if node.details.get("approved") else ""
        node.fail(INTERRUPTED, f"Its process died before it had finished.{effect}")
    return node


def merge(part: Node, *, into: Node) -> None:
    """Add a worker's part of a turn to `into`, as if the turn had run here. Usage is not added."""
    folder = Folding(into)
    for child in part.children:
        child.parent = into
        folder.add(child)
    into.omitted += part.omitted
    for failures in part.omitted_failures:
        count_failures(into, failures)
    into.details["worker"] = part.details.get("worker")
    if EXPOSED_BY in part.details and EXPOSED_BY not in into.details:
        into.details |= {EXPOSED_BY: part.details[EXPOSED_BY], WITHHELD: True}
    merge_waits(part.details, into=into.details)
    for line in part.details.get("budgets", ()):
        if line not in into.details.setdefault("budgets", []):
            into.details["budgets"].append(line)


def usage_of(transaction: Transaction, runs: Sequence[str]) -> dict[str, Usage]:
    sums = (
        func.sum(nodes.c[name]) for name in ("requests", "input_tokens", "output_tokens", "cost")
    )
    unpriced = func.count() - func.count(nodes.c.cost)
    estimated = func.count().filter(nodes.c.estimated)
    query = select(nodes.c.run, unpriced, estimated, *sums).where(nodes.c.run.in_(runs))
    return dict.fromkeys(runs, NO_USAGE) | {
        run: Usage(int(requests), int(read), int(written), None if unknown else cost, bool(guesses))
        for run, unknown, guesses, requests, read, written, cost in transaction.execute(
            query.group_by(nodes.c.run)
        )
    }
