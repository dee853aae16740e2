"""Tells whether a DataFrame has changed, much faster than encoding it would.

An array can be changed in place, with nothing to notice it by, so all its bytes have to be read.
"""

import hashlib
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from sandbox._wire.dataframes import cells
from sandbox._wire.dataframes.encoding import flat_pieces, walk
from sandbox._wire.dataframes.objects import blocks_of
from sandbox._wire.pacing import UNPACED

_text_checksums: dict[int, bytes] = {}
"""By the id of each live Arrow array of text. Those never change, and so are read only once."""


def fingerprint(value: Any, convert: Callable[[Any], Any]) -> bytes:
    """Return a checksum, which can be compared only with others from this process."""
    digest = hashlib.sha256()
    for part in _parts(value):
        for header, array in walk(part, UNPACED):
            digest.update(header)
            if isinstance(array, pa.ChunkedArray):
                digest.update(_arrow_checksum(array))
            elif array is not None:
                digest.update(_checksum(_numpy_buffers(array, convert)))
    return digest.digest()


def _parts(value: Any) -> Iterator[Any]:
    if not isinstance(value, pd.DataFrame):
        yield value
        return
    yield from value.axes
    for positions, array in blocks_of(value):
        yield positions
        yield np.asarray(array) if isinstance(array.dtype, np.dtype) else array


def _checksum(buffers: Iterable[Any]) -> bytes:
    return b"".join(zlib.crc32(buffer).to_bytes(4) for buffer in buffers)


def _arrow_checksum(array: Any) -> bytes:
    if array.type != pa.large_string():  # numbers may share their memory with a numpy array
        return _checksum(_arrow_buffers(array))
    if id(array) not in _text_checksums:
        _text_checksums[id(array)] = _checksum(_arrow_buffers(array))
        weakref.finalize(array, _text_checksums.pop, id(array))
    return _text_checksums[id(array)]


def _arrow_buffers(array: Any) -> Iterator[Any]:
    for chunk in array.chunks:
        # A slice has all the buffers of the array that it is from, unless it is copied.
        is_slice = chunk.offset or chunk.get_total_buffer_size() > 2 * chunk.nbytes
        own = pa.concat_arrays([chunk]) if is_slice else chunk
        yield len(own).to_bytes(8)
        yield from filter(None, own.buffers())


def _numpy_buffers(array: Any, convert: Callable[[Any], Any]) -> Iterator[Any]:
    for piece in flat_pieces(array.T if array.flags.f_contiguous else array):
        if piece.dtype != object:
            yield piece.view("u1")
        elif cells.IMMUTABLE_TYPES.issuperset(map(type, listed := piece.tolist())):
            # Either would not do alone: an address can be reused, and 1 has the hash of 1.0.
            yield piece.tobytes() + hash(tuple(listed)).to_bytes(8, signed=True)
        else:
            yield b"".join(b"%d:%s" % (len(each), each) for each in cells.tokens(listed, convert))
    yield bytes([array.flags.f_contiguous])
