"""Tells whether two sets of variables hold the same data, with the same aliases and cycles.

The order of the variables and of a set's items makes no difference. Nor does it matter whether two
equal values that cannot change are one object.
"""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from sandbox._guest.python.snapshot import DATAFRAME, Snapshots
from sandbox._guest.saved_dataframes import SavedDataFrames
from sandbox._guest.snapshots import Encodings
from sandbox._wire.bulk_copy import LEAVES

_MUTABLE = frozenset({list, dict, set, Counter, OrderedDict, defaultdict, deque, bytearray})


@dataclass
class _SavedDataFrame:
    """Stands for a DataFrame of the snapshot's, which is compared by its key alone."""

    key: str


def are_same(
    variables: Mapping[str, Any],
    encodings: Encodings,
    snapshots: Snapshots,
    dataframes: SavedDataFrames,
) -> bool:
    numbers: dict[object, int] = {}
    key_of = dataframes.key_finder()
    own, saved = (
        _Outline(each, snapshots, key_of, numbers).values
        for each in (variables, snapshots.restore(encodings, _SavedDataFrame))
    )
    return own == saved


class _Outline:
    """Describes variables in an order that does not depend on how they were made."""

    def __init__(
        self,
        variables: Mapping[str, Any],
        snapshots: Snapshots,
        key_of: Callable[[Any], str],
        numbers: dict[object, int],
    ) -> None:
        """`numbers` gives each distinct value a number, and is shared by the two outlines."""
        self._snapshots = snapshots
        self._key_of = key_of
        self._numbers = numbers
        # Each value is kept alive here, so that the id of a temporary one cannot be reused.
        self._described: dict[int, tuple[int, object]] = {}
        self._mutable: list[object] = []
        self.values: list[object] = [
            (name, self._number(variables[name])) for name in sorted(variables)
        ]
        for value in self._mutable:  # describing one may add others
            self.values.append(self._contents(value))

    def _number(self, value: Any) -> int:
        kind = type(value)
        if kind in LEAVES:
            # As text, NaN equals itself and the two zeros differ.
            return self._number_for((kind, value.hex() if kind is float else value))
        if name := self._snapshots.names.get(id(value)):
            return self._number_for(name)
        if id(value) not in self._described:
            if kind in _MUTABLE or kind not in self._snapshots.kinds:
                self._mutable.append(value)
                number = self._number_for(len(self._mutable))
            else:
                number = self._number_for(self._contents(value))
            self._described[id(value)] = number, value
        return self._described[id(value)][0]

    def _contents(self, value: Any) -> object:
        kind = type(value)
        if kind is _SavedDataFrame:
            return DATAFRAME, value.key
        if kind not in self._snapshots.kinds:
            return DATAFRAME, self._key_of(value)
        parts = [self._number(part) for part in self._snapshots.kinds[kind].split(value)]
        return kind.__name__, *(sorted(parts) if kind in (set, frozenset) else parts)

    def _number_for(self, description: object) -> int:
        return self._numbers.setdefault(description, len(self._numbers))
