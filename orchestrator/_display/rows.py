"""Arranges a trace as the rows of a display. It is read once, since the run may not have ended."""

import heapq
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby

from orchestrator._display import states, text
from orchestrator._display.joining import joined
from orchestrator._display.previews import Previews
from orchestrator._display.protocols import ShownNode

_FOLD_ABOVE = 8
"""Successes are folded only among more siblings than this."""
_SHORTEST_FOLD = 5
_OPEN_UP_TO = 30
"""If a row has more children than this, only those that lead to a failure start expanded."""
_FAILURES_OPENED = 12


@dataclass(eq=False, slots=True)
class Row:
    """One node, or a fold. A fold's children are calls in a row that all succeeded."""

    node: ShownNode
    """For a fold, the node that made its calls."""
    parent: "Row | None" = None
    is_fold: bool = False
    children: list["Row"] = field(default_factory=list)
    index: int = 0
    """Its place in the outline."""
    has_failed: bool = False
    failures_below: int = 0
    """It includes the failures that the trace only counted."""
    is_clean: bool = True
    """Whether it and all below it have succeeded."""
    is_open: bool = False
    preview: str = ""
    """Its node's input, shortened to what tells it from the others of its name."""

    @property
    def failures(self) -> int:
        return self.has_failed + self.failures_below

    @property
    def calls(self) -> int:
        """How many of its parent's children it stands for."""
        return len(self.children) if self.is_fold else 1

    def with_ancestors(self) -> Iterator["Row"]:
        row: Row | None = self
        while row:
            yield row
            row = row.parent


def outline(root: ShownNode) -> list[Row]:
    """List all the rows of a trace, each parent before its children."""
    rows: list[Row] = []
    stack = [_row_for(joined([root]))]
    while stack:
        row = stack.pop()
        row.index = len(rows)
        rows.append(row)
        stack += reversed(row.children)
    previews = Previews(row.node for row in rows)
    for row in rows:
        row.preview = previews.of(row.node)
    _choose_open_rows(rows)
    return rows


def failures_to_show(rows: list[Row], most: int) -> list[Row]:
    """Choose failures in tree order. If there are too many, take from each sort in rotation."""
    failures = [row for row in rows if row.has_failed]
    if len(failures) <= most:
        return failures
    seen: Counter[object] = Counter()

    def turn(row: Row) -> tuple[int, int]:
        sort = text.sort_of(row.node)
        seen.update((sort, sort[:3]))
        return seen[sort], seen[sort[:3]]

    return sorted(heapq.nsmallest(most, failures, key=turn), key=lambda row: row.index)


def _row_for(node: ShownNode) -> Row:
    row = Row(node, has_failed=states.has_failed(node), is_clean=node.status == "ok")
    if not (node.children or node.omitted_failures):  # as most nodes are
        return row
    children = [_row_for(child) for child in node.children[:]]
    counted = sum(failures["count"] for failures in states.counted_failures(node))
    row.failures_below = counted + sum(child.failures for child in children)
    row.is_clean &= not counted and all(child.is_clean for child in children)
    _adopt(row, list(_folded(node, children)) if len(children) > _FOLD_ABOVE else children)
    return row


def _adopt(parent: Row, children: list[Row]) -> Row:
    parent.children = children
    for child in children:
        child.parent = parent
    return parent


def _folded(node: ShownNode, children: list[Row]) -> Iterator[Row]:
    for kind, group in groupby(children, lambda row: row.is_clean and row.node.kind):
        run = list(group)
        if kind in ("tool", "agent") and len(run) >= _SHORTEST_FOLD:
            yield _adopt(Row(node, is_fold=True), run)
        else:
            yield from run


def _choose_open_rows(rows: list[Row]) -> None:
    """Expand the way to the first failures and to unfinished work, or else the root's own work."""
    root = rows[0]
    root.is_open = True
    # A request that failed is usually retried, so it is not worth the room.
    failed = [row for row in rows if row.has_failed and row.node.kind != "model"]
    for row in rows[1:]:
        assert row.parent
        if len(row.parent.children) <= _OPEN_UP_TO and not row.is_fold:
            is_top = row.parent is root and row.node.kind in ("snippet", "agent")
            row.is_open = states.is_unfinished(row.node) or (is_top and not failed)
    for failure in failures_to_show(failed, _FAILURES_OPENED):
        for row in failure.with_ancestors():
            row.is_open = True
