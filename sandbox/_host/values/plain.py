"""Copies the host's values as plain data, in the form that pydantic's schema gives for them."""

import functools
import heapq
import itertools
from collections.abc import (
    Iterable,
    Iterator,
    Set,
)
from contextlib import suppress
from typing import Any

from sandbox._host.base.slices import SLICED, pause, wait_for_thread
from sandbox._host.values.core_schemas import has_fields
from sandbox._host.values.serializer import Serializer
from sandbox._wire import bounds, packing
from sandbox._wire.drawings import as_png, drawing_of
from sandbox._wire.values import SCALARS, Copier

_ITEMS_PER_STEP = 256
_ITEMS_SORTED_AT_ONCE = 10_000


def to_plain(
    value: object, *, or_repr: bool = False, outer_levels: int = 0, dataframes: bool = False
) -> Any:
    """Copy a value as plain data: none, booleans, numbers, text, bytes, lists and maps.

    Args:
        value: What to copy. Models, dataclasses, dates and all else that pydantic can serialize
            become their plain form.
        or_repr: Whether an object that has no plain form becomes its `repr`, in place of an error.
        outer_levels: How many levels of wrapping, such as a list of arguments, do not count
            towards the limit on depth.
        dataframes: Whether DataFrames, Series and arrays are kept, in place of becoming lists and
            maps. Those of polars and pyarrow become pandas objects. An array is not copied.

    Returns:
        The copy, which shares no list or map with `value`.

    Raises:
        TypeError: The value holds an object that has no plain form.
        ValueError: The value is past a limit. The copy never grows past it.
    """
    if type(value) in SCALARS:
        return value
    return _HostCopier(or_repr, outer_levels, dataframes).copy(value)


def pack(data: object) -> bytes:
    """Encode plain data as MessagePack, and return the bytes.

    Args:
        data: Plain data, such as `to_plain` returns.

    Raises:
        TypeError: A cell of a DataFrame holds an object that has no plain form.
        ValueError: The encoded value is larger than the limit of 32 MB, or its DataFrames are
            larger than the limit of 256 MB.
    """
    return packing.pack(data, SLICED, convert=to_plain)


def pack_input(value: object, *, dataframes: bool) -> bytes:
    """Copy and encode one of the host's inputs, which may be larger than other values.

    Call it through `in_slices`. `unpack` decodes the bytes that it returns.

    Args:
        value: What to encode.
        dataframes: Whether the receiver takes DataFrames, Series and arrays as themselves.

    Raises:
        TypeError: The value holds an object that has no plain form.
        ValueError: The value is past the limit of 256 MB, or of 50 million elements.
    """
    data = _HostCopier(False, 0, dataframes, bounds.INPUT).copy(value)
    return packing.pack(data, SLICED, limits=bounds.INPUT, convert=to_plain)


class _HostCopier(Copier):
    pacer = SLICED

    def entries(self, container: Any, is_map: bool) -> Iterable[Any]:
        # Another task may change the container between slices, so this goes through a copy.
        entries = dict(container).items() if is_map else tuple(container)
        pause()
        if len(entries) <= _ITEMS_PER_STEP:
            return entries
        return itertools.chain.from_iterable(_batches(entries, _ITEMS_PER_STEP))

    def simplify(self, value: Any) -> Any:
        if isinstance(value, Set) and len(value) > _ITEMS_SORTED_AT_ONCE:
            return _sorted_in_slices(value)
        kind: type = type(value)
        if has_fields(kind) and (serializer := _serializer_for(kind)):
            return serializer.dump(value)
        form = super().simplify(value)
        if form is NotImplemented and (serializer := _serializer_for(kind)):
            return serializer.dump(value, as_json=True)
        if form is NotImplemented and not self._or_repr and (drawing := drawing_of(value)):
            return {"data": as_png(drawing, pause), "media_type": "image/png"}
        return form


class ItemCopier(_HostCopier):
    """Copies arrays too, because a generator may fill one array again for its next item."""

    def _dataframe(self, value: Any) -> Any:
        kept = super()._dataframe(value)
        return wait_for_thread(kept.copy) if kept is value else kept


def _batches(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, size)):
        yield batch
        pause()


def _sorted_in_slices(items: Set[Any]) -> list[Any]:
    try:
        merged = heapq.merge(*map(sorted, _batches(items, _ITEMS_SORTED_AT_ONCE)))
        return [item for batch in _batches(merged, _ITEMS_PER_STEP) for item in batch]
    except TypeError:
        return list(items)


@functools.lru_cache(maxsize=1024)
def _serializer_for(kind: type) -> Serializer | None:
    """Return pydantic's view of a class, or `None` if pydantic has no JSON form for it."""
    from pydantic import PydanticUserError

    # pydantic takes these to mean "anything" and "any class", and so knows nothing of them.
    if kind is not object and not issubclass(kind, type | Iterator):
        with suppress(PydanticUserError):
            return Serializer(kind)
    return None
