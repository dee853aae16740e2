"""Saves variables as bytes that a fresh guest can restore, with their types, aliases and cycles.

A snapshot is a list of `[name, tree]` pairs. The tree of a scalar is the scalar itself. The tree of
any other value is `[kind, *parts]`, and `[n]` refers back to the nth such value in the snapshot.
A DataFrame, a Series or an array is `["dataframe", key]`, and its bytes are kept apart.

Only known types are saved, and not their subclasses, so that saving runs none of a snippet's code.
Snapshots are stored and read by later versions, so every kind must stay readable.
"""

import importlib
import sys
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from functools import partial
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

from msgspec import Raw

from sandbox._guest.guest import Snapshot
from sandbox._guest.saved_dataframes import NoRoom, NotData, SavedDataFrames
from sandbox._wire.dataframes.objects import is_dataframe
from sandbox._wire.packing import pack, unpack

_SCALARS = frozenset({type(None), bool, int, float})
_SHORT = 200
_BY_NAME = "name"
_DATAFRAME = "dataframe"


class Kind(NamedTuple):
    split: Callable[[Any], Collection[Any]]
    join: Callable[[list[Any]], Any]


def _items(value: Collection[Any]) -> Collection[Any]:
    return value


def _entries(value: Mapping[Any, Any]) -> list[Any]:
    return [*value, *value.values()]


def _mapping(parts: list[Any]) -> dict[Any, Any]:
    half = len(parts) // 2
    return dict(zip(parts[:half], parts[half:], strict=True))


def _fields(kind: type, *names: str) -> Kind:
    return Kind(attrgetter(*names), lambda parts: kind(*parts))


def _clock(kind: type, *names: str) -> Kind:
    fields = attrgetter("fold", *names, "hour", "minute", "second", "microsecond", "tzinfo")
    return Kind(fields, lambda parts: kind(*parts[1:], fold=parts[0]))


def _from_first(kind: type, parts: list[Any]) -> Any:
    return kind(parts[0])


def _text(kind: type) -> Kind:
    return Kind(lambda value: [str(value)], partial(_from_first, kind))


_KINDS: dict[type, Kind] = {
    **{kind: Kind(_items, kind) for kind in (list, tuple, set, frozenset)},
    **{kind: _text(kind) for kind in (Decimal, UUID, ZoneInfo)},
    dict: Kind(_entries, _mapping),
    Counter: Kind(_entries, lambda parts: Counter(_mapping(parts))),
    OrderedDict: Kind(_entries, lambda parts: OrderedDict(_mapping(parts))),
    defaultdict: Kind(
        lambda value: [value.default_factory, *_entries(value)],
        lambda parts: defaultdict(parts[0], _mapping(parts[1:])),
    ),
    deque: Kind(lambda value: [value.maxlen, *value], lambda parts: deque(parts[1:], parts[0])),
    bytearray: Kind(lambda value: [bytes(value)], lambda parts: bytearray(parts[0])),
    complex: _fields(complex, "real", "imag"),
    range: _fields(range, "start", "stop", "step"),
    Fraction: _fields(Fraction, "numerator", "denominator"),
    date: _fields(date, "year", "month", "day"),
    timedelta: _fields(timedelta, "days", "seconds", "microseconds"),
    time: _clock(time),
    datetime: _clock(datetime, "year", "month", "day"),
    timezone: Kind(lambda value: value.__getinitargs__(), lambda parts: timezone(*parts)),
}


def _numpy_kinds() -> dict[type, Kind]:
    """Return the kinds for numpy's scalars, which end up in plain data when an array is summed."""
    if not (numpy := sys.modules.get("numpy")):
        return {}
    kinds = (numpy.dtype(code).type for code in "?bhilqBHILQefd")
    return {kind: Kind(lambda value: [value.item()], partial(_from_first, kind)) for kind in kinds}


def _dataframe_types() -> frozenset[type]:
    # A guest may be unable to read this package's files, so all that it needs is imported now.
    importlib.import_module("sandbox._wire.dataframes.fingerprints")
    pandas, numpy = sys.modules["pandas"], sys.modules["numpy"]
    return frozenset({pandas.DataFrame, pandas.Series, numpy.ndarray})


class Snapshots:
    def __init__(self, tuples: Iterable[type], dataframes: bool = False) -> None:
        """`tuples` are subclasses of tuple, from the prelude, that count as data."""
        self.kinds = _KINDS | _numpy_kinds() | {kind: Kind(_items, kind) for kind in tuples}
        self.dataframe_types = _dataframe_types() if dataframes else frozenset()
        self.names: dict[int, str] = {}
        self._named: dict[str, object] = {}
        self._joins = {kind.__name__: how.join for kind, how in self.kinds.items()}
        for factory in (bool, int, float, str, *_KINDS):
            self.add_name(f"<{factory.__name__}>", factory)

    def add_name(self, name: str, value: object) -> None:
        """Register an object that every guest has, so that snapshots refer to it by `name`."""
        if replaced := self._named.get(name):
            # Another object can get the same id once this one has been collected.
            weakref.finalize(replaced, self.names.pop, id(replaced))
        self.names[id(value)] = name
        self._named[name] = value

    def add_alias(self, name: str, value: object) -> None:
        """Do as `add_name` does, but let an object that has a name already keep it."""
        self.names.setdefault(id(value), name)
        self._named[name] = value

    def encode(self, value: object, room: int) -> bytes | None:
        """Encode a named object's contents. Return `None` unless they are plain data that fits."""
        name = self.names.pop(id(value), None)
        try:
            return _Writer(self, room, SavedDataFrames()).write("", value)
        except (NotData, NoRoom, RecursionError, ValueError, MemoryError):
            return None
        finally:
            if name:
                self.names[id(value)] = name

    def save(
        self, variables: Mapping[str, object], room: int, dataframes: SavedDataFrames
    ) -> Snapshot:
        if not variables:
            return Snapshot(b"", [], [], False)
        writer = _Writer(self, room, dataframes)
        saved, lost, overflowed = {}, [], False
        for name, value in variables.items():
            try:
                saved[name] = Raw(writer.write(name, value))
            except (NotData, RecursionError):
                lost.append(name)
            except (NoRoom, ValueError, MemoryError):
                lost.append(name)
                overflowed = True
        return Snapshot(pack([*saved.values()]) if saved else b"", [*saved], lost, overflowed)

    def restore(self, snapshot: bytes, dataframes: SavedDataFrames) -> dict[str, object]:
        seen: list[Any] = []

        def build(tree: Any) -> Any:
            if type(tree) is not list:
                return tree
            kind, *parts = tree
            if isinstance(kind, int):
                return seen[kind]
            if kind == _BY_NAME:
                # A stored snapshot may name a host function that no longer exists.
                return self._named.get(parts[0])
            # A list or dict is created before its contents, so that they can refer back to it.
            index = len(seen)
            value: object = [] if kind == "list" else {} if kind == "dict" else None
            seen.append(value)
            parts = [build(part) for part in parts]
            if isinstance(value, list):
                value.extend(parts)
            elif isinstance(value, dict):
                value.update(_mapping(parts))
            elif kind == _DATAFRAME:
                seen[index] = dataframes.load(parts[0])
            else:
                # A kind with no join function is restored as its only part. That applies to long
                # text, and to a numpy scalar in a guest that has not loaded numpy.
                seen[index] = self._joins.get(kind, itemgetter(0))(parts)
            return seen[index]

        return {name: build(tree) for name, tree in unpack(snapshot)}


class _Writer:
    def __init__(self, snapshots: Snapshots, room: int, dataframes: SavedDataFrames) -> None:
        self._dataframes = dataframes
        self._dataframe_types = snapshots.dataframe_types
        self._kinds = snapshots.kinds
        self._names = snapshots.names
        self._room = room
        self._least_size = 0
        # Each value is kept alive here, so that the id of a temporary one cannot be reused.
        self._seen: dict[int, tuple[int, object]] = {}
        self._unfinished: set[int] = set()

    def write(self, name: str, value: object) -> bytes:
        """Pack one variable. If that fails, the writer's state is rolled back."""
        known, self._least_size = len(self._seen), 0
        known_dataframes = len(self._dataframes)
        try:
            packed = pack(self._trees(name, [value]))
            if len(packed) > self._room:
                raise NoRoom
        except BaseException:
            while len(self._seen) > known:
                self._seen.popitem()
            self._unfinished.clear()
            self._dataframes.truncate(known_dataframes)
            raise
        self._room -= len(packed)
        return packed

    def _trees(self, head: str, values: Collection[Any]) -> list[Any]:
        self._grow(len(values))
        trees, text = [head], 0
        for value in values:
            kind = type(value)
            if (kind is str or kind is bytes) and len(value) < _SHORT:
                text += len(value)
            elif kind not in _SCALARS:
                value = self._tree(value)
            trees.append(value)
        self._grow(text)
        return trees

    def _tree(self, value: Any) -> list[Any]:
        key, kind = id(value), type(value)
        if key in self._seen:
            if key in self._unfinished:
                raise NotData
            return [self._seen[key][0]]
        if key in self._names:
            return [_BY_NAME, self._names[key]]
        self._seen[key] = (len(self._seen), value)
        if kind is str or kind is bytes:
            self._grow(len(value))
            return ["text", value]
        if kind in self._dataframe_types and is_dataframe(value):
            return [_DATAFRAME, self._dataframes.keep(value)]
        if kind not in self._kinds:
            raise NotData
        if kind is list or kind is dict:
            if len(value) > self._room:
                raise NoRoom
            return self._trees(kind.__name__, value if kind is list else _entries(value))
        self._unfinished.add(key)
        tree = self._trees(kind.__name__, self._kinds[kind].split(value))
        self._unfinished.remove(key)
        return tree

    def _grow(self, size: int) -> None:
        self._least_size += size
        if self._least_size > self._room:
            raise NoRoom
