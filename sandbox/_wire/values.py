"""Copies Python objects as plain data: none, booleans, numbers, text, bytes, lists and maps."""

import dataclasses
import datetime
import enum
import sys
from collections import deque
from collections.abc import Collection, Iterable, Mapping, MappingView, Set
from typing import Any

from sandbox._wire import bounds

SCALARS = frozenset({type(None), bool, int, float})
_WRITTEN_AS_TEXT = (("decimal", "Decimal"), ("uuid", "UUID"), ("pathlib", "PurePath"))


class Named:
    """A host function or namespace inside a sandbox. Its plain form is its name."""

    __name__: str


def to_plain(value: object, *, or_repr: bool = False, outer_levels: int = 0) -> Any:
    """Copy a value inside a guest. The host has a `to_plain` of its own, which knows pydantic."""
    if type(value) in SCALARS:
        return value
    return Copier(or_repr, outer_levels).copy(value)


class Copier:
    """Copies values as plain data, and holds all that it copies to the limits on one value."""

    def __init__(self, or_repr: bool, outer_levels: int) -> None:
        self._or_repr = or_repr
        self._max_depth = bounds.VALUE_DEPTH + outer_levels
        self._size = 0
        self._elements = 0
        self._path: list[int] = []

    def simplify(self, value: Any) -> Any:
        """Take one step towards a value's plain form, or return `NotImplemented`."""
        return _simpler(value)

    def entries(self, container: Any, is_map: bool) -> Iterable[Any]:
        """Go through a container that is being copied. The host pauses as it does so."""
        entries: Iterable[Any] = container.items() if is_map else container
        return entries

    def copy(self, value: Any) -> Any:
        kind = type(value)
        if kind is str or kind is bytes:
            self._size += len(value)
            if self._size > bounds.VALUE_SIZE:
                raise ValueError(bounds.TOO_LARGE)
            return value
        if kind is list or kind is dict or kind is tuple:
            return self._container(value, value, kind is dict)
        if kind in SCALARS:
            return value
        # `or_repr` is set for a snippet's own value, where a DataFrame reads better as its repr.
        is_table = not self._or_repr and _is(value, "pandas", "DataFrame")
        form = _records(value) if is_table else self.simplify(value)
        if form is NotImplemented:
            return self._repr(value, f"a value of type {kind.__name__}")
        if isinstance(form, str | bytes) or not isinstance(form, Collection):
            return self.copy(form)
        return self._container(value, form, isinstance(form, Mapping))

    def _container(self, original: object, form: Any, is_map: bool) -> Any:
        self._elements += (length := len(form))
        if self._elements > bounds.VALUE_ELEMENTS:
            raise ValueError(bounds.TOO_MANY)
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
        else:
            result = [
                item if type(item) in SCALARS else copy(item) for item in self.entries(form, False)
            ]
        path.pop()
        return result

    def _key(self, key: object) -> Any:
        copy = self.copy(key)
        if isinstance(copy, list | dict):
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
    if _is(value, "pydantic.main", "BaseModel"):
        dumped = value.model_dump()
        return dumped if dumped is None or type(dumped) is bool else _simpler(dumped)
    if _is(value, "numpy", "ndarray") or _is(value, "numpy", "generic"):
        return _from_numpy(value)
    if any(_is(value, module, name) for module, name in _WRITTEN_AS_TEXT):
        return str(value)
    return NotImplemented


def _is(value: object, module: str, name: str) -> bool:
    """Test `isinstance` against `module.name`, without importing the module if it is not loaded."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _in_order(items: Iterable[Any]) -> list[Any]:
    try:
        return sorted(items)
    except TypeError:
        return list(items)


def _records(frame: Any) -> Any:
    if frame.size > bounds.VALUE_ELEMENTS:
        raise ValueError(bounds.TOO_MANY)
    # The index is kept as a column if it has a name, or holds something other than row numbers.
    if any(frame.index.names) or frame.index.dtype.kind != "i":
        frame = frame.reset_index()
    if not frame.columns.is_unique:
        raise ValueError("the DataFrame has two columns with one name")
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


def _from_numpy(value: Any) -> Any:
    if value.size > bounds.VALUE_ELEMENTS:
        raise ValueError(bounds.TOO_MANY)
    # tolist() would turn a date with nanoseconds into a bare integer.
    listed = (value.astype(str) if value.dtype.kind in "mM" else value).tolist()
    return NotImplemented if type(listed) is type(value) else listed
