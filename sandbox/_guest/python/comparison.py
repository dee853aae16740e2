"""Tells whether two snapshots hold the same variables, without restoring either.

The order of the variables and of a set's items makes no difference. Nor does it matter whether two
equal values that cannot change are one object.
"""

from typing import Any

from sandbox._wire.packing import unpack

_MUTABLE = frozenset(
    {"list", "dict", "set", "Counter", "OrderedDict", "defaultdict", "deque", "bytearray"}
    | {"dataframe"}
)
_UNORDERED = ("set", "frozenset")


def are_same(first: bytes, second: bytes) -> bool:
    numbers: dict[object, int] = {}
    return _Outline(first, numbers).values == _Outline(second, numbers).values


class _Outline:
    """Describes a snapshot in an order that does not depend on how it was written."""

    def __init__(self, snapshot: bytes, numbers: dict[object, int]) -> None:
        """`numbers` gives each distinct value a number, and is shared by the two outlines."""
        self._numbers = numbers
        self._trees: list[list[Any]] = []
        """In the order in which references count them."""
        self._described: dict[int, int] = {}
        self._mutable: list[list[Any]] = []
        variables = dict(unpack(snapshot)) if snapshot else {}
        self._collect(list(variables.values()))
        self.values: list[object] = [
            (name, self._number(variables[name])) for name in sorted(variables)
        ]
        for tree in self._mutable:  # describing one may add others
            self.values.append(self._contents(tree))

    def _collect(self, parts: list[Any]) -> None:
        pending = [part for part in reversed(parts) if type(part) is list]
        while pending:
            tree = pending.pop()
            if type(tree[0]) is str and tree[0] != "name":
                self._trees.append(tree)
                pending += [part for part in reversed(tree) if type(part) is list]

    def _number(self, tree: Any) -> int:
        if type(tree) is not list:
            # As text, NaN equals itself and the two zeros differ.
            return self._number_for((type(tree), tree.hex() if type(tree) is float else tree))
        if type(tree[0]) is int:
            tree = self._trees[tree[0]]
        if id(tree) not in self._described:
            if tree[0] in _MUTABLE:
                self._mutable.append(tree)
                self._described[id(tree)] = self._number_for(len(self._mutable))
            else:
                self._described[id(tree)] = self._number_for(self._contents(tree))
        return self._described[id(tree)]

    def _contents(self, tree: list[Any]) -> object:
        parts = [self._number(part) for part in tree[1:]]
        return tree[0], *(sorted(parts) if tree[0] in _UNORDERED else parts)

    def _number_for(self, description: object) -> int:
        return self._numbers.setdefault(description, len(self._numbers))
