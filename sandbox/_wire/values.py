"""Copies Python objects as plain data: none, booleans, numbers, text, bytes, lists and maps."""

import dataclasses
import datetime
import enum
from collections import deque
from collections.abc import Collection, Iterable, Mapping, MappingView, Set
from itertools import chain, islice
from typing import Any

from sandbox._wire import bounds
from sandbox._wire.bulk_copy import LEAVES, BulkCopy
from sandbox._wire.bulk_copy import SCALARS as SCALARS
from sandbox._wire.dataframes import objects, records
from sandbox._wire.dataframes.objects import is_dataframe, is_foreign, is_instance
from sandbox._wire.pacing import pause, wait_for_thread

_LONG_LIST = 32
"""A shorter list is quicker to copy item by item than in bulk."""
_ELEMENTS_PER_BATCH = 2048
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


def to_plain(
    value: object, *, or_repr: bool = False, outer_levels: int = 0, dataframes: bool = False
) -> Any:
    """Copy a value inside a guest. The host has a `to_plain` of its own, which knows pydantic."""
    if type(value) in SCALARS:
        return value
    return Copier(or_repr, outer_levels, dataframes).copy(value)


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

    def simplify(self, value: Any) -> Any:
        """Take one step towards a value's plain form, or return `NotImplemented`."""
        return _simpler(value)

    def entries(self, container: Any, is_map: bool) -> Iterable[Any]:
        """Go through a container that is being copied. The host yields as it does so."""
        entries: Iterable[Any] = container.items() if is_map else container
        return entries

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
        result: Any
        if is_map:
            result = {
                (copy if type(key) is str else self._key)(key): copy(item)
                for key, item in self.entries(form, True)
            }
            if len(result) < length:
                raise ValueError("two keys of a map have the same plain form")
        elif length < _LONG_LIST:
            result = self._copy_each(self.entries(form, False))
        else:
            result = self._copy_in_bulk(self.entries(form, False))
        path.pop()
        return result

    def _copy_each(self, items: Iterable[Any]) -> list[Any]:
        copy = self.copy
        return [item if type(item) in SCALARS else copy(item) for item in items]

    def _copy_in_bulk(self, items: Iterable[Any]) -> list[Any]:
        """Copy batches for as long as they are plain and within the limits, and then each item."""
        remaining, result = iter(items), list[Any]()
        count = _LONG_LIST
        while batch := list(islice(remaining, count)):
            bulk = BulkCopy(batch, self._max_depth - len(self._path))
            size, elements = self._size + bulk.size, self._elements + bulk.elements
            if bulk.copies is None or size > self._limits.size or elements > self._limits.elements:
                result += self._copy_each(chain(batch, remaining))
                break
            self._size, self._elements = size, elements
            result += bulk.copies
            count = 1 + _ELEMENTS_PER_BATCH * len(batch) // (len(batch) + bulk.elements)
            pause()
        return result

    def _key(self, key: object) -> Any:
        copy = self.copy(key)
        if type(copy) not in LEAVES:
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
