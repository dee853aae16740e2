"""Writes and reads one column as record batches in Arrow's IPC format.

No schema message is sent. The reader builds the schema itself, from a flat type that it knows, so
the bytes cannot name an extension type, a dictionary, nesting, or a type whose rows take no space.
Each batch is small, so that the host can yield between them.
"""

import struct
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from sandbox._wire import bounds

BATCH_SIZE = 1 * bounds.MB
"""The bytes that a batch usually has at most. A single cell may be as large as a plain value."""

_PREFIX = b"\xff\xff\xff\xff"
_METADATA_SIZE = 1 * bounds.KB
# These are from Arrow's Message.fbs: the positions of fields in its tables, and two enum values.
_VERSION, _HEADER_TYPE, _HEADER, _CUSTOM_METADATA = 0, 1, 2, 4
_COMPRESSION = 3
_V5, _RECORD_BATCH = 4, 3


def messages(array: Any) -> Iterator[Any]:
    """Yield a buffer for each batch of an Arrow array."""
    if array.nbytes > BATCH_SIZE and len(array) > 1:
        half = len(array) // 2
        yield from messages(array[:half])
        yield from messages(array[half:])
    elif array.nbytes > bounds.VALUE_SIZE:
        raise ValueError(f"a cell is larger than the limit of {bounds.VALUE_SIZE // bounds.MB} MB")
    elif len(array):
        yield pa.record_batch([array], names=[""]).serialize()


def read_array(message: memoryview, kind: Any) -> Any:
    """Read and fully validate one batch. The result shares no memory with `message`."""
    if len(message) > bounds.VALUE_SIZE + bounds.KB:
        raise ValueError("a batch is too large")
    _check_metadata(message)
    batch = pa.ipc.read_record_batch(pa.py_buffer(bytes(message)), pa.schema([("", kind)]))
    batch.validate(full=True)
    return batch.column(0)


def _check_metadata(message: memoryview) -> None:
    """Refuse what pyarrow would expand while it reads: compression, and custom metadata.

    pyarrow has no option to do so, and so this reads those fields of the message's flatbuffer.
    """
    size = int.from_bytes(message[4:8], "little")
    if message[:4] != _PREFIX or size > _METADATA_SIZE:
        raise ValueError("a batch has a malformed prefix")
    data = message[8 : 8 + size]

    def number(form: str, at: int) -> int:
        if at < 0:
            raise ValueError("a batch has a malformed offset")
        return int(struct.unpack_from(form, data, at)[0])

    def field(table: int, position: int) -> int:
        """Return where a table's field is, or -1 if it is absent."""
        vtable, entry = table - number("<i", table), 4 + 2 * position
        offset = number("<H", vtable + entry) if entry < number("<H", vtable) else 0
        return table + offset if offset else -1

    root = number("<I", 0)
    header = field(root, _HEADER)
    if (
        number("<h", field(root, _VERSION)) != _V5
        or number("B", field(root, _HEADER_TYPE)) != _RECORD_BATCH
        or field(root, _CUSTOM_METADATA) >= 0
        or field(header + number("<I", header), _COMPRESSION) >= 0
    ):
        raise ValueError("a batch is compressed, has metadata, or is of another version")
