"""Decodes the frames that a guest sends, on the assumption that they are hostile."""

from collections.abc import Iterator

import anyio.lowlevel
import msgspec

from sandbox._wire import bounds
from sandbox._wire.messages import ToHost
from sandbox._wire.packing import BIG_INTEGER, SURROGATE_TEXT, decode_extension

# Each of these three is the limit on one value, plus room for the message that holds the value.
MAX_FRAME = bounds.VALUE_SIZE + bounds.MB
_MAX_ELEMENTS = bounds.VALUE_ELEMENTS + 10_000
_MAX_DEPTH = bounds.VALUE_DEPTH + 2
_STEPS_BETWEEN_PAUSES = 4096

_FIXED_SIZES = {
    **dict.fromkeys([*range(0x80), 0xC0, 0xC2, 0xC3, *range(0xE0, 0x100)], 1),
    **{0xA0 + length: 1 + length for length in range(32)},
    **{0xCA: 5, 0xCB: 9, 0xCC: 2, 0xCD: 3, 0xCE: 5, 0xCF: 9, 0xD0: 2, 0xD1: 3, 0xD2: 5, 0xD3: 9},
}
_SCALAR_SIZE = bytes(_FIXED_SIZES.get(tag, 0) for tag in range(256))
# Maps each MessagePack tag without a fixed size to the kind of item that it starts, the width in
# bytes of its length field, and, if it has no such field, the length that the tag itself encodes.
_HEADERS = {
    **{0x80 + count: ("map", 0, count) for count in range(16)},
    **{0x90 + count: ("list", 0, count) for count in range(16)},
    **{0xC4 + power: ("bytes", 1 << power, 0) for power in range(3)},
    **{0xD9 + power: ("bytes", 1 << power, 0) for power in range(3)},
    **{0xC7 + power: ("extension", 1 << power, 0) for power in range(3)},
    **{0xD4 + power: ("extension", 0, 1 << power) for power in range(5)},
    **{0xDC: ("list", 2, 0), 0xDD: ("list", 4, 0), 0xDE: ("map", 2, 0), 0xDF: ("map", 4, 0)},
}

_decoder = msgspec.msgpack.Decoder(ToHost, ext_hook=decode_extension)
_lock: anyio.lowlevel.RunVar[anyio.Lock] = anyio.lowlevel.RunVar("large frames")


class GuestLost(Exception):
    """The guest died, or broke the protocol and must be killed."""


def violation(what: str) -> GuestLost:
    return GuestLost(f"the sandbox's process sent {what}, and was killed")


async def decode(frame: bytes | bytearray) -> ToHost:
    try:
        for _ in _check_limits(frame):
            # The lock lets only one large frame advance, by one batch of steps, in each turn of the
            # event loop. Other tasks then stay responsive however many frames are being checked.
            async with _large_frame_lock():
                await anyio.lowlevel.checkpoint()
        message: ToHost = _decoder.decode(frame)
    except (msgspec.DecodeError, ValueError, LookupError):
        raise violation("a malformed message") from None
    return message


def _large_frame_lock() -> anyio.Lock:
    if _lock.get(None) is None:
        _lock.set(anyio.Lock())
    return _lock.get()


def _check_limits(frame: bytes | bytearray) -> Iterator[None]:
    """Check a frame against the limits without decoding it, yielding to let other tasks run.

    Checking after decoding would be too late: 32 MB of empty lists decodes into gigabytes.
    """
    at = steps = elements = 0
    left, in_map = 1, False
    outer: list[tuple[int, bool]] = []
    while left or outer:
        if not left:
            left, in_map = outer.pop()
            continue
        steps += 1
        if not steps % _STEPS_BETWEEN_PAUSES:
            yield
        left -= 1
        if size := _SCALAR_SIZE[frame[at]]:
            at += size
            continue
        kind, width, length = _HEADERS[frame[at]]
        at += 1 + width
        if width:
            length = int.from_bytes(frame[at - width : at])
        is_key = in_map and left % 2
        if kind == "bytes":
            at += length
        elif kind == "extension":
            if frame[at] != SURROGATE_TEXT and (frame[at] != BIG_INTEGER or is_key):
                raise violation("a value that is not plain data")
            at += 1 + length
        else:
            elements += length
            outer.append((left, in_map))
            if is_key or elements > _MAX_ELEMENTS or len(outer) > _MAX_DEPTH:
                raise violation("a value past the limits")
            in_map = kind == "map"
            left = 2 * length if in_map else length
