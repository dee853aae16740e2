"""Encodes the variables of one save, in the form that `snapshot.py` describes."""

from collections.abc import Collection
from pickle import PickleError
from typing import Any

from sandbox._guest.python.pickles import CONTAINERS, Numbered, Pickle
from sandbox._guest.python.snapshot import BY_NAME, DATAFRAME, FACTORIES, PICKLE, Snapshots, entries
from sandbox._guest.saved_dataframes import SavedDataFrames
from sandbox._guest.snapshots import Encoding, NoRoom, NotData
from sandbox._wire.dataframes.objects import is_dataframe
from sandbox._wire.packing import pack

_SCALARS = frozenset({type(None), bool, int, float})
_SHORT = 200
"""Text that is shorter than this is written out each time, and so loses its identity."""


def is_written_out(value: Any) -> bool:
    kind = type(value)
    return len(value) < _SHORT if kind is str or kind is bytes else kind in _SCALARS


def encode_contents(snapshots: Snapshots, value: object, room: int) -> bytes | None:
    """Encode a named object's contents. Return `None` unless they are plain data that fits.

    Equal contents give equal bytes, which is not so for a pickle.
    """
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
        self._owners: dict[int, tuple[str, Numbered]] = {}
        """Maps the id of each value that has been written to the variable that holds it."""
        self._unlisted: list[tuple[str, Pickle | _TreeBuilder]] = []
        """The variables that have yet to be added to `_owners`, which is often not needed."""
        self._pickling_credit = 0
        """The bytes that have been written, less those of the pickles that were of no use.

        It keeps many variables that share one large value from each pickling all of it in vain.
        """

    def write(self, name: str, value: Any, room: int) -> Encoding:
        known_dataframes = len(self._dataframes)
        try:
            if is_written_out(value):
                return Encoding(_packed(name, value, room), (), False)
            self._list_owners()
            encoding = self._as_pickle(name, value, room) or self._as_tree(name, value, room)
        except (NotData, RecursionError):
            self._dataframes.truncate(known_dataframes)
            raise NotData from None
        except (NoRoom, ValueError, MemoryError):
            self._dataframes.truncate(known_dataframes)
            raise NoRoom from None
        self._pickling_credit += len(encoding.data)
        return encoding

    def _list_owners(self) -> None:
        while self._unlisted:
            name, source = self._unlisted[-1]
            self._owners.update(dict.fromkeys(source.numbered, (name, source.numbered)))
            self._unlisted.pop()

    def _as_pickle(self, name: str, value: Any, room: int) -> Encoding | None:
        if type(value) not in CONTAINERS or len(value) > room or self._pickling_credit < 0:
            return None
        if id(value) in self._owners:
            return None
        try:
            pickle = Pickle(value, room)
            if self._shares_a_value(pickle):
                self._pickling_credit -= len(pickle.data)
                return None
            data = _packed(name, [PICKLE, pickle.data], room)
        except (NotData, NoRoom, PickleError, RecursionError, ValueError, MemoryError):
            return None  # a tree can hold more types, and is smaller for some values
        self._unlisted.append((name, pickle))
        return Encoding(data, (), False)

    def _shares_a_value(self, pickle: Pickle) -> bool:
        """Say whether a pickle has a copy of something that is named or has been written."""
        if not (self._owners or self._snapshots.has_named_data):
            return False
        numbered = pickle.numbered
        keys = numbered.keys()
        shared = (keys & self._owners.keys()) | (keys & self._snapshots.names.keys())
        return not all(is_written_out(numbered[key][1]) for key in shared)

    def _as_tree(self, name: str, value: object, room: int) -> Encoding:
        builder = _TreeBuilder(self._snapshots, room, self._dataframes, self._owners)
        data = _packed(name, builder.tree_of(value), room)
        self._unlisted.append((name, builder))
        return Encoding(data, builder.refers_to, builder.is_opaque)


def _packed(name: str, tree: object, room: int) -> bytes:
    data = pack([[name, tree]])
    if len(data) > room:
        raise NoRoom
    return data


class _TreeBuilder:
    """Makes the tree of one variable."""

    def __init__(
        self,
        snapshots: Snapshots,
        room: int,
        dataframes: SavedDataFrames,
        owners: dict[int, tuple[str, Numbered]],
    ) -> None:
        # Each value is kept alive here, so that the id of a temporary one cannot be reused.
        self.numbered: Numbered = {}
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
            if (kind is str or kind is bytes) and len(value) < _SHORT:
                text += len(value)
            elif kind not in _SCALARS:
                value = self._tree(value)
            trees.append(value)
        self._take_room(text)
        return trees

    def _tree(self, value: Any) -> list[Any]:
        key, kind = id(value), type(value)
        if key in self.numbered:
            if key in self._unfinished:
                raise NotData
            return [self.numbered[key][0]]
        if key in self._owners:
            owner, numbered = self._owners[key]
            self.refers_to.add(owner)
            return [numbered[key][0], owner]
        if key in self._names:
            self.is_opaque |= not (kind is type and value in FACTORIES)
            return [BY_NAME, self._names[key]]
        self.numbered[key] = (len(self.numbered), value)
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
