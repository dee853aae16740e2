"""Pickles of built-in data, which are many times quicker to write than a snapshot's trees are.

They hold only scalars, text, bytes, lists, tuples, dicts, sets and frozensets. None of those needs
a class or a function to be named, so neither writing nor reading one can run any other code.
"""

from functools import cached_property
from io import BytesIO
from pickle import Pickler, Unpickler
from typing import Any, NoReturn, TypeAlias, cast

from sandbox._guest.snapshots import NoRoom, NotData

CONTAINERS = frozenset({list, tuple, dict, set, frozenset})
# The next protocol would write a `PickleBuffer` as if it were bytes.
_PROTOCOL = 4

Numbered: TypeAlias = dict[int, tuple[int, object]]
"""Maps the id of each value in an encoding to its number there, and to the value itself."""


class _Output(BytesIO):
    room: int

    def write(self, data: Any) -> int:
        if self.tell() + len(data) > self.room:
            raise NoRoom
        return super().write(data)


class _DataPickler(Pickler):
    def reducer_override(self, value: object) -> NoReturn:
        """The pickler calls this for every value of another type, including any subclass."""
        raise NotData


class _DataUnpickler(Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise NotData


class Pickle:
    def __init__(self, value: object, room: int) -> None:
        """Pickle a value, or raise `NotData` or `NoRoom`."""
        output = _Output()
        output.room = room
        self._pickler = _DataPickler(output, _PROTOCOL)
        self._pickler.dump(value)
        self.data = output.getvalue()

    @cached_property
    def numbered(self) -> Numbered:
        """This takes about as long as the pickling did."""
        return self._pickler.memo.copy()


def load(data: bytes) -> tuple[object, dict[int, object]]:
    """Return a pickle's value, and each of the values in it by its number."""
    unpickler = _DataUnpickler(BytesIO(data))
    return unpickler.load(), cast(dict[int, object], unpickler.memo.copy())
