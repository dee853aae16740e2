"""Keeps the order of sets.

A set's order is that of its hash table, which depends on all that was ever added and removed.
Pickle builds a new table. So the old one's layout is saved too, and is put back through ctypes.
"""

import ctypes
import gc
import sys
from collections.abc import Container
from itertools import compress
from operator import lt
from typing import Any

from sandbox._guest.python.stored import Later, stored

_EMPTY, _USED, _REMOVED = range(3)
_SMALL = 8
_Word = ctypes.c_ssize_t
_WORD = ctypes.sizeof(_Word)


class _Set(ctypes.Structure):
    """CPython's `PySetObject`, after its header. A table has an address and a hash in each slot."""

    _fields_ = [
        *((name, _Word) for name in ("fill", "used", "mask", "table", "hash", "finger")),
        ("small_table", _Word * (2 * _SMALL)),
    ]

    @classmethod
    def of(cls, value: object) -> "_Set":
        return cls.from_address(id(value) + object.__basicsize__)

    def slots(self) -> Any:
        return (_Word * (2 * (self.mask + 1))).from_address(self.table)


def _address_of_the_removed() -> int:
    """Return what a table has in the slot of an item that has been removed."""
    sample = {0}
    sample.remove(0)
    return int(_Set.of(sample).slots()[0])


_REMOVED_ITEM = _address_of_the_removed()
_allocate = ctypes.PYFUNCTYPE(_Word, _Word)(("PyMem_Malloc", ctypes.pythonapi))
_free = ctypes.PYFUNCTYPE(None, _Word)(("PyMem_Free", ctypes.pythonapi))


class Census:
    """Finds the sets that are pickled after it is made.

    Pickle calls no reducer for a set, and a hook for every object would double its time. But the
    collector knows all the sets, and one that has been written has gained a reference, in the memo.
    """

    def __init__(self, left_out: Container[int]) -> None:
        found = [each for each in gc.get_objects() if type(each) is set or type(each) is frozenset]
        self._sets = [each for each in found if id(each) not in left_out]
        del found
        self._counts = list(map(sys.getrefcount, self._sets))

    def layouts_of_those_written(self) -> list[Later]:
        has_gained = list(map(lt, self._counts, map(sys.getrefcount, self._sets)))
        return list(filter(None, map(_layout_of, compress(self._sets, has_gained))))


def _layout_of(value: set[Any] | frozenset[Any]) -> Later | None:
    """Return what restores a set's table, unless adding its items in order gives that table."""
    header, items = _Set.of(value), tuple(value)
    if header.fill == header.used and not header.finger:
        again = set(items)
        if _Set.of(again).mask == header.mask and tuple(again) == items:
            return None
    addresses = header.slots()[::2]
    slots = bytearray(map(bool, addresses))
    for at in range(len(slots)) if header.fill > header.used else ():
        if addresses[at] == _REMOVED_ITEM:
            slots[at] = _REMOVED
    return Later(_arrange_set, value, items, bytes(slots), header.finger)


@stored
def _arrange_set(value: Any, items: tuple[Any, ...], slots: bytes, finger: int) -> None:
    own = {item: item for item in value}
    if len(own) != len(items) or not all(item in own for item in items):
        return  # it has a NaN, or items whose hashes have changed
    table, in_order = (_Word * (2 * len(slots)))(), map(own.__getitem__, items)
    for at, slot in enumerate(slots):
        if slot == _USED:
            table[2 * at : 2 * at + 2] = [id(item := next(in_order)), hash(item)]
        elif slot == _REMOVED:
            table[2 * at : 2 * at + 2] = [_REMOVED_ITEM, -1]
    header = _Set.of(value)
    before = bytes(header.slots()), header.fill
    _replace_table(header, bytes(table), len(slots) - slots.count(_EMPTY))
    header.finger = finger
    if not all(item in value for item in own):  # their hashes come from their addresses
        _replace_table(header, *before)


def _replace_table(header: _Set, table: bytes, fill: int) -> None:
    """The new table holds the same objects as the old one, and takes over its references."""
    size, small = len(table) // (2 * _WORD), ctypes.addressof(header.small_table)
    if not (address := small if size == _SMALL else _allocate(len(table))):
        raise MemoryError
    ctypes.memmove(address, table, len(table))
    old, header.table, header.mask, header.fill = header.table, address, size - 1, fill
    if old != small:
        _free(old)
