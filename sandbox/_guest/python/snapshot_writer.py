"""Encodes the variables of one save, in the form that `snapshot.py` describes."""

from collections.abc import Collection, Iterable
from itertools import count
from typing import Any, TypeAlias

from sandbox._guest.python.plain_data import SHORT, ids_if_plain, objects_in
from sandbox._guest.python.snapshot import BY_NAME, DATAFRAME, FACTORIES, PLAIN, Snapshots, entries
from sandbox._guest.saved_dataframes import SavedDataFrames
from sandbox._guest.snapshots import Encoding, NoRoom, NotData
from sandbox._wire.dataframes.objects import is_dataframe
from sandbox._wire.packing import pack
from sandbox._wire.values import SCALARS

_Owners: TypeAlias = dict[int, "tuple[str, _PlainValue | _TreeValue]"]
"""Maps the id of each object that has been written to the variable that holds it."""


def encode_contents(snapshots: Snapshots, value: object, room: int) -> bytes | None:
    """Encode a named object's contents. Return `None` unless they are plain data that fits."""
    name = snapshots.names.pop(id(value), None)
    try:
        return pack(_TreeBuilder(snapshots, room, SavedDataFrames(), {}).tree_of(value))
    except (NotData, NoRoom, RecursionError, ValueError, MemoryError):
        return None
    finally:
        if name:
            snapshots.names[id(value)] = name


class SnapshotWriter:
    def __init__(self, snapshots: Snapshots, dataframes: SavedDataFrames) -> None:
        self._snapshots = snapshots
        self._dataframes = dataframes
        self._owners: _Owners = {}
        self._last: tuple[str, _PlainValue | _TreeValue] | None = None
        """This is added to `_owners` only when a variable follows it that may refer to it."""

    def write(self, name: str, value: Any, room: int) -> Encoding:
        known_dataframes, kind = len(self._dataframes), type(value)
        try:
            if kind in SCALARS or ((kind is str or kind is bytes) and len(value) < SHORT):
                return Encoding(_packed(name, value, room), (), False)
            return self._write_object(name, value, room)
        except (NotData, RecursionError):
            self._dataframes.truncate(known_dataframes)
            raise NotData from None
        except (NoRoom, ValueError, MemoryError):
            self._dataframes.truncate(known_dataframes)
            raise NoRoom from None

    def _write_object(self, name: str, value: object, room: int) -> Encoding:
        if self._last:
            self._owners.update(dict.fromkeys(self._last[1].ids, self._last))
            self._last = None
        if ids := ids_if_plain(value, room, (self._owners.keys(), self._snapshots.names.keys())):
            data = _packed(name, [PLAIN, value], room)
            self._last = name, _PlainValue(value, ids)
            return Encoding(data, (), False)
        builder = _TreeBuilder(self._snapshots, room, self._dataframes, self._owners)
        data = _packed(name, builder.tree_of(value), room)
        self._last = name, _TreeValue(builder.seen)
        return Encoding(data, builder.refers_to, builder.is_opaque)


def _packed(name: str, tree: object, room: int) -> bytes:
    data = pack([[name, tree]])
    if len(data) > room:
        raise NoRoom
    return data


class _PlainValue:
    def __init__(self, value: object, ids: Iterable[int]) -> None:
        self.ids = ids
        self._levels = objects_in(value)
        self._numbers: dict[int, int] = {}

    def number_of(self, key: int) -> int:
        while key not in self._numbers:
            self._numbers.update(zip(map(id, next(self._levels)), count(len(self._numbers))))
        return self._numbers[key]


class _TreeValue:
    def __init__(self, seen: dict[int, tuple[int, object]]) -> None:
        self.ids = seen

    def number_of(self, key: int) -> int:
        return self.ids[key][0]


class _TreeBuilder:
    """Makes the tree of one variable."""

    def __init__(
        self,
        snapshots: Snapshots,
        room: int,
        dataframes: SavedDataFrames,
        owners: _Owners,
    ) -> None:
        # Each value is kept alive here, so that the id of a temporary one cannot be reused.
        self.seen: dict[int, tuple[int, object]] = {}
        self.refers_to: set[str] = set()
        self.is_opaque = False
        self._dataframes = dataframes
        self._dataframe_types = snapshots.dataframe_types
        self._kinds = snapshots.kinds
        self._names = snapshots.names
        self._owners = owners
        self._room = room
        self._unfinished: set[int] = set()

    def tree_of(self, value: object) -> Any:
        return self._trees("", [value])[1]

    def _trees(self, head: str, values: Collection[Any]) -> list[Any]:
        self._take_room(len(values))
        trees, text = [head], 0
        for value in values:
            kind = type(value)
            if (kind is str or kind is bytes) and len(value) < SHORT:
                text += len(value)
            elif kind not in SCALARS:
                value = self._tree(value)
            trees.append(value)
        self._take_room(text)
        return trees

    def _tree(self, value: Any) -> list[Any]:
        key, kind = id(value), type(value)
        if key in self.seen:
            if key in self._unfinished:
                raise NotData
            return [self.seen[key][0]]
        if key in self._owners:
            owner, source = self._owners[key]
            self.refers_to.add(owner)
            return [source.number_of(key), owner]
        if key in self._names:
            self.is_opaque |= not (kind is type and value in FACTORIES)
            return [BY_NAME, self._names[key]]
        self.seen[key] = (len(self.seen), value)
        if kind is str or kind is bytes:
            self._take_room(len(value))
            return ["text", value]
        if kind in self._dataframe_types and is_dataframe(value):
            self.is_opaque = True  # it may be a view of another, or hold another variable's list
            return [DATAFRAME, self._dataframes.keep(value)]
        if kind not in self._kinds:
            raise NotData
        if kind is list or kind is dict:
            if len(value) > self._room:
                raise NoRoom
            return self._trees(kind.__name__, value if kind is list else entries(value))
        self._unfinished.add(key)
        tree = self._trees(kind.__name__, self._kinds[kind].split(value))
        self._unfinished.remove(key)
        return tree

    def _take_room(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise NoRoom
