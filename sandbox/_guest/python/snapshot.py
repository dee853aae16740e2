"""Encodes variables so that a fresh guest can restore them, with their types, aliases and cycles.

An encoding is a list of `[name, tree]` pairs. The tree of a scalar is the scalar itself. The tree
of any other value is `[kind, *parts]`, and `[n]` refers back to the nth such value in the encoding.
`[n, name]` does the same for the encoding of an earlier variable. A DataFrame, a Series or an array
is `["dataframe", key]`, and its bytes are kept apart. A whole variable may be `["plain", value]`,
and the values in it are then numbered as `plain_data.objects_in` lists them.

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
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

from sandbox._guest.python.plain_data import objects_in
from sandbox._guest.snapshots import Encodings
from sandbox._wire.packing import unpack

BY_NAME = "name"
DATAFRAME = "dataframe"
PLAIN = "plain"


class Kind(NamedTuple):
    split: Callable[[Any], Collection[Any]]
    join: Callable[[list[Any]], Any]


def _items(value: Collection[Any]) -> Collection[Any]:
    return value


def entries(value: Mapping[Any, Any]) -> list[Any]:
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
    dict: Kind(entries, _mapping),
    Counter: Kind(entries, lambda parts: Counter(_mapping(parts))),
    OrderedDict: Kind(entries, lambda parts: OrderedDict(_mapping(parts))),
    defaultdict: Kind(
        lambda value: [value.default_factory, *entries(value)],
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
FACTORIES = frozenset({bool, int, float, str, *_KINDS})
"""The types that a snapshot can name, as it does for a `defaultdict(list)`."""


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
        for factory in FACTORIES:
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

    def restore(
        self, encodings: Encodings, load_dataframe: Callable[[str], Any]
    ) -> dict[str, object]:
        reader = _Reader(self._named, self._joins, load_dataframe)
        for encoding in encodings:
            reader.read(encoding)
        return reader.variables


class _Reader:
    def __init__(
        self,
        named: Mapping[str, object],
        joins: Mapping[str, Callable[[list[Any]], Any]],
        load_dataframe: Callable[[str], Any],
    ) -> None:
        self.variables: dict[str, object] = {}
        self._named = named
        self._joins = joins
        self._load_dataframe = load_dataframe
        self._seen: list[Any] = []
        self._seen_in: dict[str, list[Any]] = {}
        """The values of each variable by number. A plain one's are listed when they are needed."""

    def read(self, encoding: bytes | memoryview) -> None:
        self._seen = []
        for name, tree in unpack(encoding):
            if type(tree) is list and tree[0] == PLAIN:
                self.variables[name] = tree[1]
            else:
                self.variables[name], self._seen_in[name] = self._build(tree), self._seen

    def _build(self, tree: Any) -> Any:
        if type(tree) is not list:
            return tree
        seen, (kind, *parts) = self._seen, tree
        if isinstance(kind, int):
            return (self._values_of(parts[0]) if parts else seen)[kind]
        if kind == BY_NAME:
            # A stored snapshot may name a host function that no longer exists.
            return self._named.get(parts[0])
        # A list or dict is created before its contents, so that they can refer back to it.
        index = len(seen)
        value: object = [] if kind == "list" else {} if kind == "dict" else None
        seen.append(value)
        parts = [self._build(part) for part in parts]
        if isinstance(value, list):
            value.extend(parts)
        elif isinstance(value, dict):
            value.update(_mapping(parts))
        elif kind == DATAFRAME:
            seen[index] = self._load_dataframe(parts[0])
        else:
            # A kind with no join function is restored as its only part. That applies to long text,
            # and to a numpy scalar in a guest that has not loaded numpy.
            seen[index] = self._joins.get(kind, itemgetter(0))(parts)
        return seen[index]

    def _values_of(self, name: str) -> list[Any]:
        if name not in self._seen_in:
            self._seen_in[name] = [*chain(*objects_in(self.variables[name]))]
        return self._seen_in[name]
