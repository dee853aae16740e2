"""Copies many items that are plain data already, with little Python code for each item.

It goes level by level: all the rows, then all their values, and so on. Each step is one call that
loops in C. It converts nothing and reports no error, and leaves both to `values.Copier`.
"""

from collections.abc import Iterator
from itertools import chain, compress, islice, repeat
from operator import countOf, is_, itemgetter, length_hint
from typing import Any

SCALARS = frozenset({type(None), bool, int, float})
LEAVES = SCALARS | {str, bytes}
_GROUPS: dict[type, type] = {**dict.fromkeys(LEAVES, object), list: list, tuple: tuple, dict: dict}

_MOST_ELEMENTS = 8192
"""The host cannot yield during one copy, so this keeps it short."""
_MOST_LEVELS = 4
"""A copy that gives up is tried again further down, so this bounds how often an item is read."""
_MANY_ROWS = 32
"""Fewer rows than this are quicker to copy together than by columns."""


class _GiveUp(Exception):
    pass


class BulkCopy:
    """One attempt to copy a list's items.

    Attributes:
        copies: The items' copies. It is `None` if they hold anything that has to be converted, a
            key that is not text, or too many elements or levels.
        elements: How many elements the items hold.
        size: The total length of their text and bytes.
    """

    def __init__(self, items: list[Any], levels: int) -> None:
        """`levels` is how many levels of lists and maps the items may have."""
        self.elements = self.size = 0
        self.copies: list[Any] | None
        try:
            self.copies = self._copy(items, min(levels, _MOST_LEVELS))
        except _GiveUp:
            self.copies = None

    def _copy(self, items: list[Any], levels: int) -> list[Any]:
        """Return copies of the items, or the same list if none of them is a container."""
        kinds = set(map(type, items))
        if kinds <= LEAVES:
            if not kinds <= SCALARS:
                # `length_hint` is slower than `len`, but gives 0 for a scalar.
                self.size += sum(map(len if len(kinds) == 1 else length_hint, items))
            return items
        if not (levels and kinds <= _GROUPS.keys()):
            raise _GiveUp
        if len(kinds) > 1:
            return self._copy_mixed(items, levels)
        self.elements += sum(map(len, items))
        if self.elements > _MOST_ELEMENTS:
            raise _GiveUp
        return (self._copy_maps if dict in kinds else self._copy_lists)(items, levels - 1)

    def _copy_mixed(self, items: list[Any], levels: int) -> list[Any]:
        """Copy the leaves and each kind of container apart, and put the copies back in order."""
        groups = list(map(_GROUPS.__getitem__, map(type, items)))
        copies: dict[type, Iterator[Any]] = {}
        for group in dict.fromkeys(groups):
            members = list(compress(items, map(is_, groups, repeat(group))))
            copies[group] = iter(self._copy(members, levels))
        return list(map(next, map(copies.__getitem__, groups)))

    def _copy_maps(self, originals: list[Any], levels: int) -> list[Any]:
        # The copies are what is checked, because another thread may change the originals.
        maps = list(map(dict.copy, originals))
        keys = list(chain.from_iterable(maps))
        if countOf(map(type, keys), str) < len(keys):
            raise _GiveUp
        first = list(maps[0])
        is_even = len(maps) >= _MANY_ROWS and len(keys) == len(first) * len(maps)
        if is_even and keys == first * len(maps):
            self._copy_columns(maps, first, levels)
            return maps
        self.size += sum(map(len, keys))
        values = list(chain.from_iterable(map(dict.values, maps)))
        if (copies := self._copy(values, levels)) is values:
            return maps
        # `zip` stops at the end of a map's keys, before it takes the next map's first value.
        return list(map(dict, map(zip, maps, repeat(iter(copies)))))

    def _copy_columns(self, rows: list[Any], keys: list[str], levels: int) -> None:
        """Put copies in maps that all have these keys. A column is usually of one kind."""
        for key in keys:
            self.size += len(key) * len(rows)
            column = list(map(itemgetter(key), rows))
            if (copies := self._copy(column, levels)) is not column:
                for row, copy in zip(rows, copies, strict=True):
                    row[key] = copy

    def _copy_lists(self, originals: list[Any], levels: int) -> list[Any]:
        lists: list[Any] = list(map(list, originals))
        items = list(chain.from_iterable(lists))
        if (copies := self._copy(items, levels)) is items:
            return lists
        return list(map(list, map(islice, repeat(iter(copies)), map(len, lists))))
