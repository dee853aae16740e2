"""Copies Python objects as plain data: none, booleans, numbers, text, bytes, lists and maps."""

import dataclasses
import datetime
import enum
from collections import deque
from collections.abc import Collection, Iterable, Mapping, MappingView, Set
from contextlib import suppress
from itertools import chain, islice
from operator import length_hint
from typing import Any

from msgspec import Raw, msgpack

from sandbox._wire import bounds
from sandbox._wire.dataframes import objects, records
from sandbox._wire.dataframes.objects import is_dataframe, is_foreign, is_instance
from sandbox._wire.pacing import ITEMS_PER_STEP, paced, pause, wait_for_thread

SCALARS = frozenset({type(None), bool, int, float})
_LEAVES = SCALARS | {str, bytes}
_PLAIN = _LEAVES | {dict, list, tuple}

_LONG_LIST = 32
"""A shorter list is quicker to copy item by item than in bulk."""
_ELEMENTS_PER_BATCH = 2048
_MOST_ELEMENTS, _MOST_TEXT = 8192, bounds.MB
"""The host cannot yield during one batch, so these keep it short."""
_MOST_LEVELS = 4
"""A batch that is not plain is tried again further down, so this bounds how often it is read."""
_WRITTEN_AS_TEXT = (
    *(("decimal", "Decimal"), ("uuid", "UUID"), ("pathlib", "PurePath")),
    *(("pandas", "Period"), ("pandas", "Interval")),
)


class Named:
    """A host function or namespace inside a sandbox. Its plain form is its name."""

    __name__: str

    def __hash__(self) -> int:
        # The default comes from an address, so a replay would find a set of these in another order.
        return hash(self.__name__)


def to_plain(value: object, *, or_repr: bool = False) -> Any:
    """Copy a value inside a guest. The host has a `to_plain` of its own, which knows pydantic."""
    return value if type(value) in SCALARS else Copier(or_repr, 0).copy(value)


class Copier:
    """Copies values as plain data, and holds all that it copies to the limits on one value."""

    def __init__(
        self,
        or_repr: bool,
        outer_levels: int,
        dataframes: bool = False,
        limits: bounds.ValueLimits = bounds.VALUE,
    ) -> None:
        self._keeps_dataframes = dataframes
        self._dataframes_size = 0
        self._limits = limits
        self._or_repr = or_repr
        self._max_depth = bounds.VALUE_DEPTH + outer_levels
        self._size = 0
        self._elements = 0
        self._path: list[int] = []
        self._encodes = False

    def simplify(self, value: Any) -> Any:
        """Take one step towards a value's plain form, or return `NotImplemented`."""
        return _simpler(value)

    def copy_to_pack(self, value: Any) -> Any:
        """Make a copy that is fit only for `pack`, because its long lists are encoded already."""
        self._encodes = True
        return self.copy(value)

    def copy(self, value: Any) -> Any:
        kind = type(value)
        if kind is str or kind is bytes:
            self._size += len(value)
            if self._size > self._limits.size:
                raise ValueError(self._limits.too_large)
            return value
        if kind is list or kind is dict or kind is tuple:
            return self._container(value, value, kind is dict)
        if kind in SCALARS:
            return value
        form = NotImplemented
        if hasattr(kind, "shape"):  # this quickly rules out all but tables and arrays
            if self._keeps_dataframes and (is_dataframe(value) or is_foreign(value)):
                return self._dataframe(value)
            if self._becomes_lists(value):
                form = records.plain_form(value, self._limits)
        if form is NotImplemented:
            form = self.simplify(value)
        if form is NotImplemented:
            return self._repr(value, f"a value of type {kind.__name__}")
        if isinstance(form, str | bytes) or not isinstance(form, Collection):
            return self.copy(form)
        return self._container(value, form, isinstance(form, Mapping))

    def _dataframe(self, value: Any) -> Any:
        self._dataframes_size += objects.buffer_size(value)
        if self._dataframes_size > bounds.DATAFRAMES_SIZE:
            raise ValueError(bounds.DATAFRAMES_TOO_LARGE)
        if is_foreign(value):
            return wait_for_thread(lambda: objects.as_pandas(value))
        # pandas copies the data itself only when one of the two is changed.
        return value if is_instance(value, "numpy", "ndarray") else value.copy(deep=False)

    def _becomes_lists(self, value: Any) -> bool:
        # `or_repr` is set for a snippet's own value, where a table reads better as its repr.
        if is_instance(value, "pandas", "Series"):
            return not (self._or_repr and len(value) > self._limits.elements)
        if records.is_tabular(value):
            return self._keeps_dataframes or not self._or_repr
        return is_instance(value, "numpy", "ndarray")

    def _container(self, original: object, form: Any, is_map: bool) -> Any:
        self._elements += (length := len(form))
        if self._elements > self._limits.elements:
            raise ValueError(self._limits.too_many)
        path, copy = self._path, self.copy
        if len(path) == self._max_depth:
            raise ValueError(bounds.CYCLE if len(set(path)) < len(path) else bounds.TOO_DEEP)
        path.append(id(original))
        # Another task may change the container between slices, so this goes through a copy.
        entries: Any = dict(form).items() if is_map else tuple(form)
        pause()
        result: Any
        if is_map:
            result = {
                (copy if type(key) is str else self._key)(key): copy(item)
                for key, item in (entries if length < ITEMS_PER_STEP else paced(entries))
            }
            if len(result) < length:
                raise ValueError("two keys of a map have the same plain form")
        elif length < _LONG_LIST:
            result = [item if type(item) in SCALARS else copy(item) for item in entries]
        else:
            result = self._copy_in_bulk(entries)
            result += map(copy, paced(islice(entries, len(result), None)))
        path.pop()
        return result

    def _copy_in_bulk(self, items: tuple[Any, ...]) -> list[Any]:
        """Copy the first items in batches, for as long as those are plain and within the limits."""
        copies, count = list[Any](), _LONG_LIST
        levels = min(self._max_depth - len(self._path), _MOST_LEVELS)
        # msgspec raises for a few plain values, such as an integer beyond 64 bits.
        with suppress(OverflowError, TypeError, UnicodeEncodeError):
            while batch := items[len(copies) : len(copies) + count]:
                if not (found := _measure(batch, levels)):
                    break
                elements, size = self._elements + found[0], self._size + found[1]
                if size > self._limits.size or elements > self._limits.elements:
                    break
                encoded = msgpack.encode(batch)
                copies += _as_raw(encoded, len(batch)) if self._encodes else msgpack.decode(encoded)
                self._size, self._elements = size, elements
                count = 1 + _ELEMENTS_PER_BATCH * len(batch) // (len(batch) + found[0])
                pause()
        return copies

    def _key(self, key: object) -> Any:
        copy = self.copy(key)
        if type(copy) not in _LEAVES:
            return self._repr(key, f"a map key of type {type(key).__name__}")
        # Python's hash of an integer is predictable, so larger ones could be made to collide.
        if isinstance(copy, int) and not -(2**63) <= copy < 2**64:
            raise ValueError("an integer beyond 64 bits cannot be a map's key")
        return copy

    def _repr(self, value: object, what: str) -> Any:
        if not self._or_repr:
            raise TypeError(
                f"{what} is not plain data: use none, booleans, numbers, text, bytes, lists or maps"
            )
        return self.copy(repr(value))


def _as_raw(encoded_list: bytes, length: int) -> list[Raw]:
    """Have a list's first item stand for the bytes of them all, and each other item for none."""
    header_size = 1 if length < 16 else 3  # no batch has 65,536 items
    return [Raw(memoryview(encoded_list)[header_size:])] + [Raw(b"")] * (length - 1)


def _measure(items: Collection[Any], levels: int) -> tuple[int, int] | None:
    """Count the elements in some items, and the length of their text and bytes.

    It goes level by level: all the rows, then all their values, and so on. Each step loops in C.
    It gives `None` if they hold much, are deep, or have a part that must be converted.
    """
    elements = lengths = 0
    for _ in range(levels + 1):
        if not (kinds := set(map(type, items))) <= _PLAIN:
            return None
        lengths += 0 if kinds <= SCALARS else sum(map(length_hint, items))  # a scalar's is 0
        if kinds <= _LEAVES:
            return (elements, lengths - elements) if lengths < _MOST_TEXT else None
        maps, lists = _those_of({dict}, items, kinds), _those_of({list, tuple}, items, kinds)
        entries = sum(map(len, maps))
        if (elements := elements + entries + sum(map(len, lists))) > _MOST_ELEMENTS:
            return None
        if not {str}.issuperset(map(type, keys := set().union(*maps))):
            return None
        if len(keys) * len(maps) == entries:  # every map has every key
            lengths += sum(map(len, keys)) * len(maps)
        else:
            lengths += sum(map(len, chain.from_iterable(maps)))
        items = list(chain.from_iterable(chain(map(dict.values, maps), lists)))
    return None


def _those_of(wanted: set[type], items: Collection[Any], kinds: set[type]) -> Collection[Any]:
    if kinds <= wanted or kinds.isdisjoint(wanted):
        return items if kinds <= wanted else ()
    return [item for item in items if type(item) in wanted]


def _simpler(value: Any) -> Any:
    """Convert a value one step towards its plain form. Return `NotImplemented` if it has none."""
    match value:
        case Named():
            return value.__name__
        case enum.Enum():
            return value.value if type(value.value) in SCALARS else _simpler(value.value)
        case str():
            return str.__str__(value)
        case int():
            return int(value)
        case float():
            return float(value)
        case bytes() | bytearray() | memoryview():
            return bytes(value)
        case Mapping() | list() | tuple() | deque() | range() | MappingView():
            return value
        case Set():
            return _in_order(value)
        case datetime.date() | datetime.time():
            return value.isoformat() if value == value else None  # pandas' NaT is a date too
        case datetime.timedelta():
            return value.total_seconds()
        case type():
            return NotImplemented
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if is_instance(value, "pydantic.main", "BaseModel"):
        dumped = value.model_dump()
        return dumped if dumped is None or type(dumped) is bool else _simpler(dumped)
    if is_instance(value, "numpy", "generic"):
        return records.from_numpy(value)
    if is_instance(value, "pandas.api.typing", "NAType"):
        return None
    if any(is_instance(value, module, name) for module, name in _WRITTEN_AS_TEXT):
        return str(value)
    return NotImplemented


def _in_order(items: Iterable[Any]) -> list[Any]:
    try:
        return sorted(items)
    except TypeError:
        return list(items)
