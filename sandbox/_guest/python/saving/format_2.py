"""Reads the variables of a Python snapshot in format 1 or 2.

An encoding is a list of `[name, tree]` pairs. The tree of a scalar is the scalar itself. The tree
of any other value is `[kind, *parts]`, and `[n]` refers back to the nth such value in the encoding.
`[n, name]` does the same for the encoding of an earlier variable. A DataFrame, a Series or an array
is `["dataframe", key]`, and its bytes are a part. A whole variable may be `["plain", value]`, and
the values in it are then numbered as `_objects_in` lists them.
"""

import importlib
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from functools import partial
from operator import itemgetter
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from sandbox._guest.python.saving.definitions import MAIN, Definitions
from sandbox._guest.snapshots import PieceReader
from sandbox._wire.dataframes.objects import is_dataframe
from sandbox._wire.packing import pack, unpack

_Join = Callable[[list[Any]], Any]
_LONG_TEXT = 200


def _mapping(parts: list[Any]) -> dict[Any, Any]:
    half = len(parts) // 2
    return dict(zip(parts[:half], parts[half:], strict=True))


def _from_fields(kind: type) -> _Join:
    return lambda parts: kind(*parts)


_FROM_FIELDS = (Decimal, UUID, ZoneInfo, bytearray, complex, range, Fraction, date, timedelta)
_JOINS: dict[type, _Join] = {
    **{kind: kind for kind in (list, tuple, set, frozenset)},
    **{kind: _from_fields(kind) for kind in (*_FROM_FIELDS, timezone)},
    dict: _mapping,
    Counter: lambda parts: Counter(_mapping(parts)),
    OrderedDict: lambda parts: OrderedDict(_mapping(parts)),
    defaultdict: lambda parts: defaultdict(parts[0], _mapping(parts[1:])),
    deque: lambda parts: deque(parts[1:], parts[0]),
    time: lambda parts: time(*parts[1:], fold=parts[0]),
    datetime: lambda parts: datetime(*parts[1:], fold=parts[0]),
}


class PythonFormat2:
    def __init__(self, definitions: Definitions, tuples: Iterable[type], dataframes: bool) -> None:
        """`tuples` are subclasses of tuple, from the prelude, that count as data."""
        self._definitions = definitions
        joins = _JOINS | {kind: kind for kind in tuples}
        if numpy := sys.modules.get("numpy"):
            scalars = (numpy.dtype(code).type for code in "?bhilqBHILQefd")
            joins |= {kind: _from_fields(kind) for kind in scalars}
        self._joins = {kind.__name__: join for kind, join in joins.items()}
        if dataframes:  # a guest may be unable to read this package's files
            importlib.import_module("sandbox._wire.dataframes.encoding")

    def restore(self, encodings: list[bytes], read: PieceReader) -> list[str]:
        variables, lost = self._read(encodings, read)
        self._definitions.scopes[MAIN].update(variables)
        return lost

    def equals(self, encodings: list[bytes], read: PieceReader, left_out: list[str]) -> bool:
        variables = self._definitions.named_variables()
        saved, lost = self._read(encodings, read)
        own = variables.keys() - {*left_out, *lost}
        compared = saved.keys() - set(left_out)
        if not compared <= own or not own - compared <= self._definitions.of_the_setup().keys():
            return False
        partners: dict[int, object] = {}
        return all(_are_same(partners, variables[name], saved[name]) for name in compared)

    def _read(self, encodings: list[bytes], read: PieceReader) -> tuple[dict[str, Any], list[str]]:
        """Return the variables, and the names of those that refer to something that is gone."""
        named = {f"<{kind.__name__}>": kind for kind in (bool, int, float, str, *_JOINS)}
        defined = {f"setup {name}": each for name, each in self._definitions.of_the_setup().items()}
        reader = _Reader({**named, **self._definitions.names.host, **defined}, self._joins, read)
        for encoding in encodings:
            reader.read(encoding)
        whole = {name: each for name, each in reader.variables.items() if name not in reader.lost}
        return whole, sorted(reader.lost)


class _Reader:
    def __init__(self, named: dict[str, object], joins: dict[str, _Join], read: PieceReader):
        self.variables: dict[str, object] = {}
        self.lost: set[str] = set()
        self._named = named
        self._joins = joins
        self._read = read
        self._name = ""
        self._seen: list[Any] = []
        self._seen_in: dict[str, list[Any]] = {}
        """The values of each variable by number. A plain one's are listed when they are needed."""

    def read(self, encoding: bytes) -> None:
        self._seen = []
        for self._name, tree in unpack(encoding):
            if type(tree) is list and tree[0] == "plain":
                self.variables[self._name] = tree[1]
            else:
                self.variables[self._name] = self._build(tree)
                self._seen_in[self._name] = self._seen

    def _build(self, tree: Any) -> Any:
        if type(tree) is not list:
            return tree
        seen, (kind, *parts) = self._seen, tree
        if isinstance(kind, int):
            return (self._values_of(parts[0]) if parts else seen)[kind]
        if kind == "name":
            if parts[0] not in self._named:
                self.lost.add(self._name)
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
        elif kind == "dataframe":
            try:
                seen[index] = unpack(*self._read(parts))
            except (TypeError, ValueError):  # a later pandas has written what this one lacks
                self.lost.add(self._name)
        else:
            # A kind with no join function is restored as its only part. That applies to long text,
            # and to a numpy scalar in a guest that has not loaded numpy.
            seen[index] = self._joins.get(kind, itemgetter(0))(parts)
        return seen[index]

    def _values_of(self, name: str) -> list[Any]:
        if name in self.lost:
            self.lost.add(self._name)
        if name not in self._seen_in:
            self._seen_in[name] = _objects_in(self.variables[name])
        return self._seen_in[name]


def _objects_in(value: Any) -> list[Any]:
    """List a plain value's containers and then its long texts, one level after another."""
    found, containers = [value], [value]
    while containers:
        items = [
            item for each in containers for item in (each.values() if type(each) is dict else each)
        ]
        containers = [item for item in items if type(item) in (list, dict)]
        found += containers
        found += [item for item in items if type(item) in (str, bytes) and len(item) >= _LONG_TEXT]
    return found


def _are_same(partners: dict[int, object], own: Any, saved: Any) -> bool:
    """Say whether two values hold the same data, with the same aliases and cycles."""
    if own is saved or type(own) is not type(saved):
        return own is saved
    if type(own).__hash__ is None:
        if id(own) in partners or id(saved) in partners:
            return partners.get(id(own)) is saved
        partners[id(own)], partners[id(saved)] = saved, own
    if is_dataframe(own):
        return pack(own) == pack(saved)
    if isinstance(own, dict):
        own, saved = ([*each, *each.values()] for each in (own, saved))
    if isinstance(own, list | tuple | deque):
        return len(own) == len(saved) and all(map(partial(_are_same, partners), own, saved))
    # As text, NaN equals itself and the two zeros differ.
    return own == saved if isinstance(own, set | frozenset | int) else repr(own) == repr(saved)
