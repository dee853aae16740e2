"""Copies the host's values as plain data, in the form that pydantic gives, and measures them."""

import functools
import heapq
import os
import sys
from collections.abc import Callable, Iterator, Set
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, time
from typing import Any

from sandbox._host.base.time_zones import check_timezone
from sandbox._host.values import core_schemas
from sandbox._host.values.core_schemas import LISTS, MAPS, Node, TypeTraits, rewrite, with_items
from sandbox._wire import bounds, exact, packing
from sandbox._wire.dataframes.objects import is_dataframe, is_instance, memory_size
from sandbox._wire.drawings import as_png, drawing_of
from sandbox._wire.pacing import batches, paced, pause, wait_for_thread
from sandbox._wire.values import SCALARS, Copier

_ITEMS_SORTED_AT_ONCE = 10_000
_CHARACTERS_PER_ELEMENT = 10
_BITS_PER_ELEMENT = 14


@dataclass
class Exact:
    """An input for Python, in which dates, times, durations and decimals keep their types."""

    value: object
    """What the variable is to hold. Those of pandas and numpy need a sandbox with `dataframes`."""
    types: set[type] = field(default_factory=set, init=False)
    """The types that were kept, once the input has been packed."""


class Marker:
    """Has Python's dates, times, durations and decimals keep their types on the way to the host.

    Give it to `Session.run`, and then pass the run's value to `restore`.
    """

    def __init__(self) -> None:
        self.prefix = os.urandom(exact.MARKER_SIZE)

    def restore(self, value: Any) -> Any:
        """Return a run's value with those types in it. Call it through `in_slices`.

        Args:
            value: The run's value, or an argument of a call that ended the snippet. It is used up.

        Raises:
            ValueError: The guest has sent something that is not a valid value of its type.
        """
        return exact.restore(value, self.prefix)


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
    return packing.pack(data, convert=to_plain)


def pack_copy(value: object, dataframes: bool, limits: bounds.ValueLimits = bounds.VALUE) -> bytes:
    """Do what `to_plain` and then `pack` do, without copying the rows that are plain already."""
    if type(value) not in SCALARS:
        value = _HostCopier(False, 0, dataframes, limits).copy_to_pack(value)
    return packing.pack(value, limits=limits, convert=to_plain)


def pack_input(value: object, *, dataframes: bool) -> bytes:
    """Copy and encode one of the host's inputs, which may be larger than other values.

    Call it through `in_slices`. `unpack` decodes the bytes that it returns.

    Args:
        value: What to encode. It may be an `Exact`.
        dataframes: Whether the receiver takes DataFrames, Series and arrays as themselves.

    Raises:
        TypeError: The value holds an object that has no plain form.
        ValueError: The value is past the limit of 256 MB, or of 50 million elements.
    """
    if isinstance(value, Exact):
        return _pack_exact(value, dataframes)
    return pack_copy(value, dataframes, bounds.INPUT)


def _pack_exact(given: Exact, dataframes: bool) -> bytes:
    marker = Marker().prefix
    copier = _MarkingHostCopier(marker, False, 0, dataframes, bounds.INPUT)
    data, given.types = copier.copy_to_pack(given.value), copier.types
    for kind in () if dataframes else given.types:
        if (package := kind.__module__.partition(".")[0]) not in sys.stdlib_module_names:
            raise TypeError(
                f"a {kind.__name__} of {package} can be copied only with dataframes=True"
            )
    packed = packing.pack(data, limits=bounds.INPUT, convert=to_plain)
    return packing.with_marker(packed, marker) if given.types else packed


class _HostCopier(Copier):
    def simplify(self, value: Any) -> Any:
        if isinstance(value, Set) and len(value) > _ITEMS_SORTED_AT_ONCE:
            return _sorted_in_slices(value)
        kind: type = type(value)
        if core_schemas.has_fields(kind) and (serializer := _serializer_for(kind)):
            return serializer.dump(value)
        form = super().simplify(value)
        if form is NotImplemented and (serializer := _serializer_for(kind)):
            return serializer.dump(value, as_json=True)
        if form is NotImplemented and not self._or_repr and (drawing := drawing_of(value)):
            return {"data": as_png(drawing), "media_type": "image/png"}
        return form


class _MarkingHostCopier(exact.MarkingCopier, _HostCopier):
    def simplify(self, value: Any) -> Any:
        form = super().simplify(value)
        zone = value.tzinfo if isinstance(value, datetime | time) else None
        if zone and is_instance(zone, "zoneinfo", "ZoneInfo"):
            check_timezone(str(zone))  # this machine may have a zone that guests do not
        return form


class ItemCopier(_HostCopier):
    """Copies arrays too, because a generator may fill one array again for its next item."""

    def _dataframe(self, value: Any) -> Any:
        kept = super()._dataframe(value)
        return wait_for_thread(kept.copy) if kept is value else kept


def _sorted_in_slices(items: Set[Any]) -> list[Any]:
    try:
        return list(paced(heapq.merge(*map(sorted, batches(items, _ITEMS_SORTED_AT_ONCE)))))
    except TypeError:
        return list(items)


class Serializer:
    """Holds pydantic's view of a type. `Validator` describes the arguments."""

    def __init__(self, hint: Any, *, arbitrary_types: bool = False) -> None:
        # A sandbox that has no typed function starts sooner if pydantic is not imported.
        from pydantic import ConfigDict, PydanticUserError, TypeAdapter

        self.adapter: TypeAdapter[Any]
        config = ConfigDict(arbitrary_types_allowed=True) if arbitrary_types else None
        try:
            self.adapter = TypeAdapter(hint, config=config)
        except PydanticUserError as error:
            if error.code != "type-adapter-config-unused":
                raise
            self.adapter = TypeAdapter(hint)  # a model or dataclass brings its own configuration

    @functools.cached_property
    def traits(self) -> TypeTraits:
        return core_schemas.traits_of(self.adapter.core_schema)

    def dump(self, value: Any, *, as_json: bool = False) -> Any:
        return self._in_slices.to_python(
            value,
            mode="json" if as_json or self.traits.custom_json else "python",
            by_alias=self.traits.by_alias,
            polymorphic_serialization=True,  # an instance of a subclass keeps its own fields
            warnings=False,
        )

    @functools.cached_property
    def _in_slices(self) -> Any:
        return core_schemas.serializer_of(rewrite(self.adapter.core_schema, _pausing_between_items))


def _pausing_between_items(node: Node, config: Node) -> Node:
    from pydantic_core import core_schema

    def serialize_item(item: Any, serialize: Callable[[Any], Any]) -> Any:
        pause()
        return serialize(item)

    def wrap(item: Any) -> Any:
        wrapped = core_schema.wrap_serializer_function_ser_schema(serialize_item, schema=item)
        return core_schema.any_schema(serialization=wrapped)

    return with_items(node, wrap) if node["type"] in LISTS | MAPS else node


@functools.lru_cache(maxsize=1024)
def _serializer_for(kind: type) -> Serializer | None:
    """Return pydantic's view of a class, or `None` if pydantic has no JSON form for it."""
    from pydantic import PydanticUserError

    # pydantic takes these to mean "anything" and "any class", and so knows nothing of them.
    if kind is not object and not issubclass(kind, type | Iterator):
        with suppress(PydanticUserError):
            return Serializer(kind)
    return None


def is_small(value: Any) -> bool:
    """Say quickly whether a value has up to 1,000 elements, 10,000 characters or 14,000 bits."""
    waiting, elements = [value], 1000
    for part in waiting:
        if isinstance(part, str | bytes):
            elements -= len(part) // _CHARACTERS_PER_ELEMENT
        elif isinstance(part, list | dict):
            elements -= len(part)
            if elements >= 0:
                waiting += [*part, *part.values()] if isinstance(part, dict) else part
        elif isinstance(part, int):
            elements -= part.bit_length() // 64 and part.bit_length() // _BITS_PER_ELEMENT
        elif hasattr(part, "shape") and is_dataframe(part):
            return False
        if elements < 0:
            return False
    return True


def size_of(data: Any) -> int:
    """Return the bytes of memory that plain data takes. Call it through `in_slices`.

    Args:
        data: Plain data, such as `to_plain` returns. A part that it holds twice counts twice.
    """
    pause()
    if hasattr(data, "shape") and is_dataframe(data):
        return memory_size(data)
    size = sys.getsizeof(data)
    if isinstance(data, dict):
        return size + sum(map(size_of, data)) + sum(map(size_of, data.values()))
    return size + sum(map(size_of, data)) if isinstance(data, list) else size
