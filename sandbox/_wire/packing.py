"""Converts plain data to and from MessagePack.

MessagePack cannot hold integers beyond 64 bits, text with lone surrogates or DataFrames, so each of
those has an extension type. So does an input that holds the marked values of `exact`, which only
the host may send.
"""

import io
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.msgpack import Ext

from sandbox._wire import bounds, exact
from sandbox._wire.dataframes.objects import is_dataframe
from sandbox._wire.pacing import imported, pause
from sandbox._wire.values import to_plain

BIG_INTEGER = 1
SURROGATE_TEXT = 2
DATAFRAME = 3
MARKED = 4

_LIST_32, _MAP_32, _EXTENSION_32 = b"\xdd", b"\xdf", b"\xc9"
_encode = msgspec.msgpack.Encoder().encode


def pack(
    data: object,
    *,
    limits: bounds.ValueLimits = bounds.VALUE,
    convert: Callable[[Any], Any] = to_plain,
) -> bytes:
    """Encode plain data. `convert` gives the plain form of an unusual object in a DataFrame."""
    try:
        packed = _encode(data)
    except (OverflowError, UnicodeEncodeError, TypeError):
        writer = _Writer(limits, convert)
    else:
        if len(packed) > limits.size:
            raise ValueError(limits.too_large)
        return packed
    writer.write(data)
    return writer.output.getvalue()


def with_marker(packed: bytes, marker: bytes) -> bytes:
    """Have `unpack` restore the values that are marked in packed data."""
    length = len(marker) + len(packed)
    return b"".join([_EXTENSION_32, length.to_bytes(4), MARKED.to_bytes(), marker, packed])


def decode_extension(code: int, data: memoryview) -> Any:
    if code == BIG_INTEGER:
        return int.from_bytes(data, signed=True)
    if code == DATAFRAME:
        return decode_dataframe(data)
    if code == MARKED:
        return exact.restore(unpack(data[exact.MARKER_SIZE :]), bytes(data[: exact.MARKER_SIZE]))
    return str(data, "utf-8", "surrogatepass")


def decode_dataframe(data: memoryview, reserve: Callable[[int], None] = lambda size: None) -> Any:
    return _dataframe_encoding().decode(data, reserve)


_decoder = msgspec.msgpack.Decoder(ext_hook=decode_extension)


def unpack(packed: bytes | memoryview | msgspec.Raw) -> Any:
    """Decode the bytes that `pack` returned. No limit is checked."""
    return _decoder.decode(packed)


def _dataframe_encoding() -> Any:
    try:
        return imported("sandbox._wire.dataframes.encoding")
    except ImportError as error:
        raise ValueError(f"{bounds.NEEDS_DATA_EXTRA} ({error})") from None


class _Writer:
    """Encodes data that needs an extension type, piece by piece into one buffer."""

    def __init__(self, limits: bounds.ValueLimits, convert: Callable[[Any], Any]) -> None:
        self.output = io.BytesIO()
        self._limits = limits
        self._convert = convert
        self._dataframes_size = 0

    def write(self, data: object) -> None:
        pause()
        if isinstance(data, list):
            self.output.write(_LIST_32 + len(data).to_bytes(4))
            for item in data:
                self.write(item)
        elif isinstance(data, dict):
            self.output.write(_MAP_32 + len(data).to_bytes(4))
            for key, item in data.items():
                self.write(key)
                self.write(item)
        elif hasattr(data, "shape") and is_dataframe(data):
            self._write_dataframe(data)
        else:
            extended = _extended(data)
            if extended is not data:  # it may be very long
                pause()
            self.output.write(_encode(extended))
        if self.output.tell() - self._dataframes_size > self._limits.size:
            raise ValueError(self._limits.too_large)

    def _write_dataframe(self, value: object) -> None:
        header = self.output.tell()
        self.output.write(_EXTENSION_32 + bytes(4) + DATAFRAME.to_bytes())
        start = self.output.tell()
        for piece in _dataframe_encoding().encode(value, self._convert):
            self._dataframes_size += self.output.write(piece)
            if self._dataframes_size > bounds.DATAFRAMES_SIZE:
                raise ValueError(bounds.DATAFRAMES_TOO_LARGE)
        end = self.output.tell()
        self.output.seek(header + len(_EXTENSION_32))
        self.output.write((end - start).to_bytes(4))
        self.output.seek(end)


def _extended(scalar: object) -> object:
    if isinstance(scalar, int) and not -(2**63) <= scalar < 2**64:
        return Ext(BIG_INTEGER, scalar.to_bytes(scalar.bit_length() // 8 + 1, signed=True))
    if isinstance(scalar, str) and not scalar.isascii():
        return Ext(SURROGATE_TEXT, scalar.encode(errors="surrogatepass"))
    return scalar
