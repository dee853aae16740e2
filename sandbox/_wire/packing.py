"""Converts plain data to and from MessagePack.

MessagePack cannot hold integers beyond 64 bits or text with lone surrogates, so each of those has
an extension type.
"""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.msgpack import Ext

from sandbox._wire import bounds

BIG_INTEGER = 1
SURROGATE_TEXT = 2

_encode = msgspec.msgpack.Encoder().encode


def pack(data: object, pause: Callable[[], None] = lambda: None) -> bytes:
    """Encode plain data. `pause` is called often if the data has to be gone through in Python."""
    try:
        packed = _encode(data)
    except (OverflowError, UnicodeEncodeError):
        packed = _encode(_extended(data, pause))
    if len(packed) > bounds.VALUE_SIZE:
        raise ValueError(bounds.TOO_LARGE)
    return packed


def decode_extension(code: int, data: memoryview) -> int | str:
    if code == BIG_INTEGER:
        return int.from_bytes(data, signed=True)
    return str(data, "utf-8", "surrogatepass")


_decoder = msgspec.msgpack.Decoder(ext_hook=decode_extension)


def unpack(packed: bytes | msgspec.Raw) -> Any:
    """Decode the bytes that `pack` returned. No limit is checked."""
    return _decoder.decode(packed)


def _extended(data: object, pause: Callable[[], None]) -> object:
    pause()
    if isinstance(data, list):
        return [_extended(item, pause) for item in data]
    if isinstance(data, dict):
        # The map is encoded by hand, because an Ext is not hashable and so cannot be a dict's key.
        entries = (_encode(_extended(part, pause)) for entry in data.items() for part in entry)
        return msgspec.Raw(b"\xdf" + len(data).to_bytes(4) + b"".join(entries))
    if isinstance(data, int) and not -(2**63) <= data < 2**64:
        return Ext(BIG_INTEGER, data.to_bytes(data.bit_length() // 8 + 1, signed=True))
    if isinstance(data, str) and not data.isascii():
        return Ext(SURROGATE_TEXT, data.encode(errors="surrogatepass"))
    return data
