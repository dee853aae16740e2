"""Saves numpy's arrays and pandas' objects so that those which shared memory still do."""

import mmap
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from sandbox._guest.python.stored import Unsavable, filler, stored
from sandbox._guest.snapshots import NoRoom, Piece, PieceReader, PieceWriter
from sandbox._wire.dataframes import pandas_internals
from sandbox._wire.dataframes.objects import is_instance

_COPIES_BY_POLARS = 3
READER = object()
"""Stands in a pickle for the `PieceReader` of the guest that loads it.

An array's bytes are pieces of their own, because a pickle would hold a second copy while it loads.
"""


def is_subclass(kind: type, module: str, name: str) -> bool:
    return issubclass(kind, getattr(sys.modules.get(module), name, ()))


def is_dataframe_type(kind: type) -> bool:
    kinds = ("numpy", "ndarray"), ("pandas", "DataFrame"), ("pandas", "Series")
    return any(is_subclass(kind, *each) for each in kinds)


def reducer_for(kind: type, writer: PieceWriter) -> Callable[[Any], Any] | None:
    if is_subclass(kind, "numpy", "ndarray"):
        return partial(_reduce_array, writer)
    for module, name, reduce in _REDUCERS:
        if is_subclass(kind, module, name):
            return reduce
    return None


def _reduce_array(writer: PieceWriter, array: Any) -> Any:
    if is_instance(array, "numpy", "memmap"):
        raise Unsavable
    numpy, owner = sys.modules["numpy"], _owner_of(array)
    is_plain = type(array) is numpy.ndarray
    state = None if is_plain else getattr(array, "__dict__", None)
    if owner is not array and (array.size or not is_plain):
        if type(owner) is bytearray:
            start = numpy.frombuffer(owner, numpy.uint8).ctypes.data
        elif owner.flags.forc and array.dtype.kind != "T":
            start = owner.__array_interface__["data"][0]
        else:
            raise Unsavable
        offset = array.__array_interface__["data"][0] - start
        layout = array.shape, array.dtype, offset, array.strides, array.flags.writeable
        return _array_view, (type(array), owner, *layout), state, None, None, _fill_array
    if array.dtype.hasobject or array.dtype.kind == "T" or not is_plain:
        rebuild, arguments, contents = array.__reduce__()
        state = contents, state, array.flags.writeable
        return rebuild, arguments, state, None, None, _fill_object_array
    is_fortran = array.flags.f_contiguous and not array.flags.c_contiguous
    flat = numpy.ascontiguousarray(array.T if is_fortran else array).reshape(-1)
    pieces = writer.write(memoryview(flat.view(numpy.uint8))) if array.nbytes else []
    return _array, (READER, array.shape, array.dtype, is_fortran, array.flags.writeable, pieces)


def _owner_of(array: Any) -> Any:
    """Return the array or the bytearray whose memory an array is a view of, or else that array."""
    owner, base = array, array.base
    while base is not None:
        if is_instance(base, "numpy", "ndarray") or type(base) is bytearray:
            owner = base
        base = base.obj if type(base) is memoryview else getattr(base, "base", None)
    return owner


@stored
def _array(
    read: PieceReader,
    shape: tuple[int, ...],
    dtype: Any,
    is_fortran: bool,
    is_writable: bool,
    pieces: list[Piece],
) -> Any:
    numpy, at = sys.modules["numpy"], 0
    array = numpy.empty(shape, dtype, "F" if is_fortran else "C")
    for data in read(pieces):
        flat = (array.T if is_fortran else array).reshape(-1).view(numpy.uint8)
        memoryview(flat)[at : (at := at + len(data))] = data
    array.flags.writeable = is_writable
    return array


@stored
def _array_view(
    kind: type,
    owner: Any,
    shape: tuple[int, ...],
    dtype: Any,
    offset: int,
    strides: tuple[int, ...],
    is_writable: bool,
) -> Any:
    # A view can be writable although its owner has been made read-only since.
    is_locked = is_writable and type(owner) is not bytearray and not owner.flags.writeable
    if is_locked:
        owner.flags.writeable = True
    view = sys.modules["numpy"].ndarray.__new__(kind, shape, dtype, owner, offset, strides)
    view.flags.writeable = is_writable
    if is_locked:
        owner.flags.writeable = False
    return view


@filler
def _fill_array(array: Any, attributes: dict[str, Any]) -> None:
    vars(array).update(attributes)


@filler
def _fill_object_array(array: Any, state: tuple[Any, dict[str, Any] | None, bool]) -> None:
    contents, attributes, is_writable = state
    array.__setstate__(contents)
    array.flags.writeable = is_writable
    if attributes:
        _fill_array(array, attributes)


# pandas copies shared memory before it writes to it. It knows of the sharing from an object that
# the blocks and indexes have in common, which its own pickles leave out.


@stored
def _block(values: Any, placement: Any, dimensions: int, sharers: Any) -> Any:
    return pandas_internals.block_from(values, placement, dimensions, sharers)


def _reduce_index(index: Any) -> Any:
    if (sharers := pandas_internals.sharers_of(index)) is None:
        return NotImplemented
    return *index.__reduce__()[:2], sharers, None, None, _fill_index


@filler
def _fill_index(index: Any, sharers: Any) -> None:
    pandas_internals.set_sharers(index, sharers)


def _reduce_index_of_times(index: Any) -> Any:
    """The frequency is saved by itself, because pandas 3.1 can drop that of an earlier release."""
    state = pandas_internals.sharers_of(index), index.freq
    return *index.__reduce__()[:2], state, None, None, _fill_index_of_times


@filler
def _fill_index_of_times(index: Any, state: tuple[Any, Any]) -> None:
    sharers, frequency = state
    pandas_internals.set_frequency(index, frequency)
    if sharers is not None:
        _fill_index(index, sharers)


def _reduce_polars(value: Any) -> Any:
    """polars ends the process if it runs out of memory, so find out first whether it would."""
    try:
        mmap.mmap(-1, _COPIES_BY_POLARS * value.estimated_size() + 1, mmap.MAP_PRIVATE).close()
    except OSError:
        raise NoRoom from None
    return NotImplemented


_REDUCERS: list[tuple[str, str, Callable[[Any], Any]]] = [
    (*pandas_internals.BLOCK, lambda block: (_block, pandas_internals.parts_of_block(block))),
    (*pandas_internals.SHARERS, lambda sharers: (type(sharers), ())),
    (*pandas_internals.SERIES_MANAGER, lambda m: (type(m), pandas_internals.parts_of_manager(m))),
    ("pandas", "DatetimeIndex", _reduce_index_of_times),
    ("pandas", "TimedeltaIndex", _reduce_index_of_times),
    ("pandas", "Index", _reduce_index),
    ("polars", "DataFrame", _reduce_polars),
    ("polars", "Series", _reduce_polars),
]
