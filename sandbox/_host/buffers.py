"""Buffers for large values, which can be filled in short steps.

A buffer that grows is sometimes moved, and moving 200 MB stalls the event loop for over 100 ms. So
these have all their room from the start. The system gives them memory only as they are written.
"""

import io

from sandbox._host.slices import pause
from sandbox._wire.bounds import MB


def buffer_of_size(size: int) -> io.BytesIO:
    """Return a buffer of zeros, to be overwritten from its start."""
    # `bytearray(size)` would write every zero. `BytesIO` uses these bytes without copying them.
    return io.BytesIO(bytes(size))


def copy_to_buffer(data: memoryview, size: int) -> io.BytesIO:
    """Copy data to the start of a new buffer of this size. Call it through `in_slices`."""
    buffer = buffer_of_size(size)
    for start in range(0, len(data), MB):
        buffer.write(data[start : start + MB])
        pause()
    return buffer
