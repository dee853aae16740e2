"""Encodes a DataFrame as a series of blocks, each of which follows its length.

An object is a header in MessagePack, and then its parts. A header is `[kind, count, options]`. The
parts of a numpy or an Arrow array are its `count` cells, as Arrow's record batches. Any other
object has `count` further objects as its parts, as `structure.py` says.
"""

import math
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from sandbox._wire import bounds
from sandbox._wire.dataframes import cells, ipc, structure
from sandbox._wire.dataframes.objects import extent, is_dataframe
from sandbox._wire.messages import LENGTH
from sandbox._wire.pacing import pause, wait_for_thread

_NUMPY, _ARROW = "ndarray", "ChunkedArray"
_FIXED_WIDTH = re.compile(r"[<>|]([biufcSU][1-9]\d*|[mM]8(\[\d*[a-zA-Z]+\])?)")
_TOKENS_PER_BATCH = 2048
_HEADER_SIZE = 500
_MAX_DEPTH = 10
# An object within both of these is quick to take apart and to join, and so needs no thread.
_FEW_BYTES = 64 * bounds.KB
_FEW_PARTS = 100
# These estimate the memory that decoding takes, beyond the size of the bytes.
_BYTES_PER_PART = 1000
_BYTES_PER_OBJECT = 100
_BYTES_PER_CONTAINER = 150
_TOO_MANY_OBJECTS = (
    f"a DataFrame may hold {bounds.DATAFRAME_OBJECTS:,} Python objects: give its columns other "
    "dtypes than object"
)

_decode_header = msgspec.msgpack.Decoder(tuple[str, int, list[str | int | bool | None]]).decode


def _walk(value: Any) -> Iterator[tuple[bytes, Any]]:
    """Yield the header of an object and of each part. An array comes with its own header."""
    pause()
    if isinstance(value, np.ndarray):
        yield _header(_NUMPY, value.size, [value.dtype.str, *value.shape]), np.asarray(value)
    elif isinstance(value, pa.ChunkedArray):
        yield _header(_ARROW, len(value), structure.type_name(value.type)), value
    else:
        is_wide = value.ndim == 2 and value.shape[1] >= _FEW_PARTS
        split = partial(structure.split, value)
        node = wait_for_thread(split) if is_wide else split()
        yield _header(node.kind, len(node.parts), node.options), None
        for part in node.parts:
            yield from _walk(part)


def _header(kind: str, count: int, options: object) -> bytes:
    return msgspec.msgpack.encode([kind, count, options])


def _flat_pieces(array: Any) -> Iterator[Any]:
    """Yield a numpy array's items in order, in contiguous pieces that are about a batch in size."""
    flat = array.reshape(-1) if array.ndim < 2 or array.flags.c_contiguous else array.flat
    step = max(ipc.BATCH_SIZE // array.itemsize, 1)
    for start in range(0, array.size, step):
        yield np.ascontiguousarray(flat[start : start + step])


def encode(value: Any, convert: Callable[[Any], Any]) -> Iterator[Any]:
    """Yield buffers of a DataFrame's bytes. `convert` gives plain data for an unusual cell."""
    if extent(value.shape) > bounds.DATAFRAMES_SIZE:
        raise ValueError(f"a DataFrame or an array may have {bounds.DATAFRAMES_SIZE:,} rows")
    objects = 0
    for header, array in _walk(value):
        yield LENGTH.pack(len(header)) + header
        for piece in () if array is None else _as_arrow(array, convert):
            objects += len(piece) if getattr(array, "dtype", None) == np.dtype(object) else 0
            if objects > bounds.DATAFRAME_OBJECTS:
                raise ValueError(_TOO_MANY_OBJECTS)
            for message in ipc.messages(piece):
                yield LENGTH.pack(len(message))
                yield message
                pause()


def _as_arrow(array: Any, convert: Callable[[Any], Any]) -> Iterator[Any]:
    if isinstance(array, pa.ChunkedArray):
        yield from array.chunks
    elif array.dtype == object:
        if array.size > bounds.DATAFRAME_OBJECTS:
            raise ValueError(_TOO_MANY_OBJECTS)
        for batch in _in_batches(cells.tokens(array.flat, convert)):
            yield pa.array(batch, pa.large_binary())
    else:
        for piece in _flat_pieces(array):
            buffers = [None, pa.py_buffer(piece.view(np.uint8))]
            yield pa.Array.from_buffers(pa.binary(array.itemsize), len(piece), buffers)


def _in_batches(tokens: Iterator[bytes]) -> Iterator[list[bytes]]:
    batch, size = list[bytes](), 0
    for token in tokens:
        batch.append(token)
        size += len(token)
        if len(batch) == _TOKENS_PER_BATCH or size > ipc.BATCH_SIZE:
            yield batch
            batch, size = [], 0
    yield batch


def decode(data: memoryview, reserve: Callable[[int], None]) -> Any:
    """Build a DataFrame from bytes that may be hostile. It shares no memory with them.

    `reserve` is told of the bytes of memory that are about to be allocated, and may raise.
    """
    reserve(len(data))
    reader = _Reader(data, reserve)
    value = reader.read(0)
    if reader.rest or not is_dataframe(value):
        raise ValueError("the bytes are not one DataFrame")
    return value


class _Reader:
    def __init__(self, data: memoryview, reserve: Callable[[int], None]) -> None:
        self.rest = data
        self._reserve = reserve
        self._objects = 0

    def read(self, depth: int) -> Any:
        before, header = len(self.rest), self._block()
        if len(header) > _HEADER_SIZE or depth > _MAX_DEPTH:
            raise ValueError("a header is past the limits")
        kind, count, options = _decode_header(header)
        self._reserve(_BYTES_PER_PART)
        if kind == _NUMPY:
            return self._numpy(count, *options)
        if kind == _ARROW:
            return self._arrow(count, *options)
        if count > bounds.DATAFRAME_COLUMNS + 2:
            raise ValueError("an object has too many parts")
        parts = [self.read(depth + 1) for _ in range(count)]
        join = partial(structure.JOINS[kind], *options, *parts)
        is_quick = before - len(self.rest) < _FEW_BYTES and count < _FEW_PARTS
        return join() if is_quick else wait_for_thread(join)

    def _block(self) -> memoryview:
        pause()
        end = LENGTH.size + LENGTH.unpack_from(self.rest)[0]
        if end > len(self.rest):
            raise ValueError("a block is cut short")
        block, self.rest = self.rest[LENGTH.size : end], self.rest[end:]
        return block

    def _batches(self, count: int, kind: Any) -> Iterator[Any]:
        while count > 0:
            array = ipc.read_array(self._block(), kind)
            count -= len(array)
            if count < 0 or not len(array):
                raise ValueError("a batch has the wrong length")
            yield array

    def _arrow(self, count: int, *name: Any) -> Any:
        kind = structure.type_named(*name)
        chunks = []
        for chunk in self._batches(count, kind):
            self._reserve(_BYTES_PER_PART)
            chunks.append(chunk)
        return pa.chunked_array(chunks, kind)

    def _numpy(self, count: int, *options: Any) -> Any:
        name, *shape = options
        if math.prod(shape) != count or extent(shape) > bounds.DATAFRAMES_SIZE:
            raise ValueError("an array has the wrong shape")
        if name == "|O":
            return self._cells(count).reshape(shape)
        if not _FIXED_WIDTH.fullmatch(name) or count * np.dtype(name).itemsize > len(self.rest):
            raise ValueError("an array has the wrong dtype, or too few bytes")
        array, at = np.empty(shape, name), 0
        for batch in self._batches(count, pa.binary(array.itemsize)):
            piece = np.frombuffer(batch.buffers()[1], array.dtype, len(batch))
            _check_items(piece)
            array.reshape(-1)[at : at + len(piece)] = piece
            at += len(piece)
        return array

    def _cells(self, count: int) -> Any:
        if count > min(len(self.rest), bounds.DATAFRAME_OBJECTS):
            raise ValueError(_TOO_MANY_OBJECTS)
        stream = chain.from_iterable(self._tokens())
        return np.fromiter((cells.next_cell(stream) for _ in range(count)), object, count)

    def _tokens(self) -> Iterator[list[bytes]]:
        """Yield batches of tokens for as long as they are asked for."""
        while True:
            batch = ipc.read_array(self._block(), pa.large_binary())
            self._objects += len(batch)
            if len(batch) > _TOKENS_PER_BATCH or self._objects > bounds.DATAFRAME_OBJECTS:
                raise ValueError(_TOO_MANY_OBJECTS)
            tokens: list[bytes] = batch.to_pylist()
            # One wide character makes Python use four bytes for each of the others in its text.
            wide = sum(3 * len(token) for token in tokens if not token.isascii())
            containers = sum(token[:1] in cells.CONTAINER_CODES for token in tokens)
            self._reserve(
                len(tokens) * _BYTES_PER_OBJECT + containers * _BYTES_PER_CONTAINER + wide
            )
            yield tokens


def _check_items(piece: Any) -> None:
    """Check the two kinds of dtype in which some patterns of bits are not values."""
    if piece.dtype.kind == "b" and piece.view(np.uint8).max() > 1:
        raise ValueError("a boolean is neither true nor false")
    if piece.dtype.kind == "U" and piece.view(f"{piece.dtype.byteorder}u4").max() > sys.maxunicode:
        raise ValueError("a character is not in Unicode")
