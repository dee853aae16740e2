"""Decides which children a node keeps once it has too many, and counts the others."""

from collections.abc import Iterator
from typing import Any

from orchestrator._display.states import has_error, is_denied
from orchestrator._display.text import sort_of
from orchestrator._records.trace import Node

MAX_CHILDREN = 10_000
"""How many children a node keeps whatever becomes of them. Any after those are extra."""
_MAX_EXTRA = 1000
"""How many extra children a node keeps even if their failures repeat earlier ones."""
_MAX_EXTRA_WITH_NEW_FAILURES = 1100
_MAX_COUNTS = 100
_MESSAGE_LENGTH = 200


class Folding:
    """Keeps those of one node's extra children that have an error in them, up to a limit.

    A pause is kept as a failure is, because a person has to find it. It is never counted as one.
    """

    def __init__(self, parent: Node) -> None:
        self.parent = parent
        self._kept = 0
        self._sorts: set[int] = set()
        """The hashes of the sorts of error that are in the extra children that it has kept."""

    def add(self, child: Node) -> None:
        """Add a child whose subtree is complete, as one that was read from a store is."""
        children = self.parent.children
        if len(children) < MAX_CHILDREN or any(n.status == "running" for n in child.walk()):
            children.append(child)
        elif self.has_room_for(sorts := sorts_in(child)):
            children.append(child)
            self.note_kept(sorts)
        else:
            self.fold(child)

    def is_new(self, sorts: set[int]) -> bool:
        return not sorts <= self._sorts

    def has_room_for(self, sorts: set[int]) -> bool:
        limit = _MAX_EXTRA_WITH_NEW_FAILURES if self.is_new(sorts) else _MAX_EXTRA
        return bool(sorts) and self._kept < limit

    def note_kept(self, sorts: set[int]) -> None:
        self._kept += 1
        self._sorts |= sorts

    def fold(self, child: Node) -> None:
        """Count a child that is not in `children`, and every failure in it."""
        self.parent.omitted += 1
        for failures in _failures_in(child):
            count_failures(self.parent, failures)


def sorts_in(child: Node) -> set[int]:
    """Hash each sort of error in a subtree. Hashes take less memory than the messages would."""
    sorts = set()
    for node in child.walk():
        if node.error:
            sorts.add(hash(sort_of(node)))
        sorts.update(hash(_key(failures)) for failures in node.omitted_failures)
    return sorts


def count_failures(parent: Node, failures: dict[str, Any]) -> None:
    """Add an entry to a node's `omitted_failures`, or its count to the entry that matches it."""
    counts = parent.omitted_failures
    if len(counts) >= _MAX_COUNTS and _key(failures) not in map(_key, counts):
        failures = failures | {"name": "(others)", "error": "failed"}
    if earlier := next((each for each in counts if _key(each) == _key(failures)), None):
        earlier["count"] += failures["count"]
    else:
        counts.append(dict(failures))


def _failures_in(child: Node) -> Iterator[dict[str, Any]]:
    for node in child.walk():
        if has_error(node):
            sort = {"kind": node.kind, "name": node.name, "error": node.error}
            entry = sort | {"message": node.result[:_MESSAGE_LENGTH], "count": 1}
            yield entry | {"denied": True} if is_denied(node) else entry
        yield from node.omitted_failures


def _key(failures: dict[str, Any]) -> tuple[str, str, str, bool]:
    """Denials are counted apart, because a display does not show them as failures."""
    return failures["kind"], failures["name"], failures["error"], "denied" in failures
