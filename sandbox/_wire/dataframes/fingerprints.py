"""Tells whether a DataFrame has changed, much faster than encoding it would.

An array can be changed in place, with nothing to notice it by, so all its bytes have to be read.
"""

import hashlib
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from sandbox._wire.dataframes import cells
from sandbox._wire.dataframes.encoding import flat_pieces, walk
from sandbox._wire.pacing import UNPACED


def fingerprint(value: Any, convert: Callable[[Any], Any]) -> bytes:
    """Return a checksum, which can be compared only with others from this process."""
    digest = hashlib.sha256()
    for header, array in walk(value, UNPACED):
        digest.update(header)
        for buffer in () if array is None else _buffers(array, convert):
            digest.update(zlib.crc32(buffer).to_bytes(4))
    return digest.digest()


def _buffers(array: Any, convert: Callable[[Any], Any]) -> Iterator[Any]:
    if isinstance(array, pa.ChunkedArray):
        for chunk in array.chunks:
            # A slice has all the buffers of the array that it is from, unless it is copied.
            is_slice = chunk.offset or chunk.get_total_buffer_size() > 2 * chunk.nbytes
            own = pa.concat_arrays([chunk]) if is_slice else chunk
            yield len(own).to_bytes(8)
            yield from filter(None, own.buffers())
        return
    for piece in flat_pieces(array.T if array.flags.f_contiguous else array):
        if piece.dtype != object:
            yield piece.view("u1")
        elif cells.IMMUTABLE_TYPES.issuperset(map(type, listed := piece.tolist())):
            # Either would not do alone: an address can be reused, and 1 has the hash of 1.0.
            yield piece.tobytes() + hash(tuple(listed)).to_bytes(8, signed=True)
        else:
            yield b"".join(b"%d:%s" % (len(each), each) for each in cells.tokens(listed, convert))
    yield bytes([array.flags.f_contiguous])
