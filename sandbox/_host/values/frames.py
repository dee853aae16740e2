"""Decodes the frames that a guest sends, on the assumption that they are hostile."""

import itertools
import math
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeAlias, cast

import msgspec

from sandbox._host.base.errors import GuestLost, violation
from sandbox._host.base.memory import MemoryAccount, MemoryRefused
from sandbox._host.base.slices import in_slices
from sandbox._host.values.plain import size_of
from sandbox._wire import bounds, packing
from sandbox._wire.messages import Part, Print, Readings, ToHost
from sandbox._wire.pacing import paced, pause
from sandbox._wire.packing import BIG_INTEGER, DATAFRAME, SURROGATE_TEXT, decode_extension

# Each of these three is the limit on one value, plus room for the message that holds the value.
MAX_FRAME = bounds.VALUE_SIZE + bounds.MB
_MAX_ELEMENTS = bounds.VALUE_ELEMENTS + 10_000
_MAX_DEPTH = bounds.VALUE_DEPTH + 2
MAX_FRAME_WITH_DATAFRAMES = MAX_FRAME + bounds.DATAFRAMES_SIZE
_STEPS_PER_PIECE = 2048
_MANY_ROWS = 4
"""With fewer items than this left in a list, looking for rows costs more than it saves."""
SMALL_FRAME = 2048
"""A frame of fewer bytes than this is decoded at once, and its memory is not counted."""
# These allow for the copy that validation makes, in which each map may become a pydantic model.
_BYTES_PER_ELEMENT = 100
_BYTES_PER_MAP = 500

_FIXED_SIZES = {
    **dict.fromkeys([*range(0x80), 0xC0, 0xC2, 0xC3, *range(0xE0, 0x100)], 1),
    **{0xA0 + length: 1 + length for length in range(32)},
    **{0xCA: 5, 0xCB: 9, 0xCC: 2, 0xCD: 3, 0xCE: 5, 0xCF: 9, 0xD0: 2, 0xD1: 3, 0xD2: 5, 0xD3: 9},
}
_SCALAR_SIZE = tuple(_FIXED_SIZES.get(tag, 0) for tag in range(256))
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
_TEXT_WIDTHS = {tag: width for tag, (kind, width, _) in _HEADERS.items() if kind == "bytes"}

_decoder = msgspec.msgpack.Decoder(ToHost, ext_hook=decode_extension)
_decode_at_once: Callable[[bytes | bytearray], ToHost] = _decoder.decode
BYTES_ONLY_PREFIXES = tuple(
    msgspec.msgpack.encode(kind(b"")).removesuffix(msgspec.msgpack.encode(b""))
    for kind in (Print, Readings, Part)
)
"""How the frames begin whose types leave room for nothing but bytes."""
_TAGS_TO_CHECK = re.compile(rb"[\x81-\x8f\xc7-\xc9\xd4-\xd8\xdc-\xdf]")
"""The first bytes of maps that have keys, of extensions, and of long lists."""

_Cuts: TypeAlias = dict[int, dict[int, int]]
"""Where a frame's large containers can be cut into pieces that are quick to decode.

It maps each container's offset to its cuts. A cut is the offset of one of the container's items, or
of its end, with the number of items from there on. A map's keys count as items too. A DataFrame
is decoded by itself, so it is listed like a container whose only cut is its end.
"""
_ReadDataFrame: TypeAlias = Callable[[memoryview], Any]


class _Survey(NamedTuple):
    cuts: _Cuts
    elements: int
    maps: int
    dataframes_size: int


def decode_if_tiny(frame: bytearray) -> ToHost | None:
    """Decode a frame that is very short and is plain data, as most frames are."""
    if len(frame) > bounds.VALUE_DEPTH:
        return None
    try:
        if _TAGS_TO_CHECK.search(frame):  # without those, it is too simple to break a limit
            _check_limits(bytes(frame), dataframes=False)
        return _decode_at_once(frame)
    except (GuestLost, msgspec.DecodeError, ValueError, LookupError):
        return None  # `decode` says what is wrong


async def decode(
    frame: bytes, memory: MemoryAccount | None = None, *, dataframes: bool = False
) -> ToHost:
    """Decode a frame. Unless it is small or only bytes, count what its values take in `memory`."""
    try:
        if frame.startswith(BYTES_ONLY_PREFIXES):
            return _decode_at_once(frame)
        if len(frame) < SMALL_FRAME and not _check_limits(frame, dataframes).cuts:
            return _decode_at_once(frame)
        return await in_slices(_decode_large, frame, memory or MemoryAccount(), dataframes)
    except (msgspec.DecodeError, ValueError, LookupError):
        raise violation("a malformed message") from None


def _decode_large(frame: bytes, memory: MemoryAccount, dataframes: bool) -> ToHost:
    cuts, elements, maps, dataframes_size = _check_limits(frame, dataframes)
    if (plain_size := len(frame) - dataframes_size) > MAX_FRAME:
        raise violation("a message past the size limit")
    if not cuts:
        message = _decode_at_once(frame)
        memory.take(size_of(list(msgspec.structs.astuple(message))))
        return message
    # Text can take more bytes in Python than it does in UTF-8.
    memory.take(2 * plain_size + elements * _BYTES_PER_ELEMENT + maps * _BYTES_PER_MAP)
    fields = _decode_in_pieces(frame, 0, cuts, partial(_decode_dataframe, memory))
    return cast(ToHost, msgspec.convert(fields, ToHost, builtin_types=[bytes]))


def _decode_dataframe(memory: MemoryAccount, data: memoryview) -> Any:
    try:
        return packing.decode_dataframe(data, memory.take)
    except MemoryRefused:
        raise
    except Exception:  # pandas, numpy and pyarrow have many errors for what is not valid
        raise violation("a malformed DataFrame") from None


def unpack(packed: bytes) -> Any:
    """Decode the bytes that `pack` returned. Call it through `in_slices` if they may be many.

    Args:
        packed: The encoded value. No limit is enforced, so pass only bytes that you trust.

    Raises:
        msgspec.DecodeError: The bytes are not valid MessagePack.
        ValueError: They hold a DataFrame, and pandas or pyarrow is not installed.
    """
    with suppress(GuestLost, LookupError):  # msgspec then decodes them, or says what is wrong
        if cuts := _check_limits(packed, dataframes=True, max_elements=math.inf).cuts:
            return _decode_in_pieces(packed, 0, cuts, packing.decode_dataframe)
    return packing.unpack(packed)


def _check_limits(frame: bytes, dataframes: bool, max_elements: float = _MAX_ELEMENTS) -> _Survey:
    """Check a frame against the limits without decoding it, and count its elements and maps.

    Checking after decoding would be too late: 32 MB of empty lists decodes into gigabytes.
    """
    at = steps = elements = maps = dataframes_size = 0
    start, left, in_map = -1, 1, False  # these describe the innermost open container
    outer: list[tuple[int, int, bool]] = []
    cuts: _Cuts = {}
    expects_rows = True
    while left or outer:
        if not left:
            if start in cuts:
                cuts[start][at] = 0
            start, left, in_map = outer.pop()
            continue
        steps += 1
        if not steps % _STEPS_PER_PIECE:
            _cut_here(cuts, at, start, left, outer)
            pause()
            expects_rows = True
        left -= 1
        if size := _SCALAR_SIZE[frame[at]]:
            at += size
            continue
        kind, width, length = _HEADERS[frame[at]]
        item, at = at, at + 1 + width
        if width:
            length = int.from_bytes(frame[at - width : at])
        is_key = in_map and left % 2
        if kind == "bytes":
            at += length
        elif kind == "extension" and frame[at] == DATAFRAME and dataframes and not is_key:
            at += 1 + length
            dataframes_size += length
            _cut_here(cuts, item, start, left + 1, outer)
            cuts[item] = {at: 0}
        elif kind == "extension":
            if frame[at] != SURROGATE_TEXT and (frame[at] != BIG_INTEGER or is_key):
                raise violation("a value that is not plain data")
            at += 1 + length
        else:
            is_map, rows = kind == "map", 0
            items = 2 * length if is_map else length
            if expects_rows and left >= _MANY_ROWS and not in_map:
                before_cut = (_STEPS_PER_PIECE - steps % _STEPS_PER_PIECE) // (1 + items)
                rows, end = _skip_rows(frame, item, at, items, min(1 + left, before_cut))
                expects_rows = rows > 0
            elements += length * (rows or 1)
            maps += is_map * (rows or 1)
            if is_key or elements > max_elements or len(outer) >= _MAX_DEPTH:
                raise violation("a value past the limits")
            if rows:
                at, left, steps = end, left + 1 - rows, steps - 1 + rows * (1 + items)
            else:
                outer.append((start, left, in_map))
                start, left, in_map = item, items, is_map
    if at != len(frame):
        raise violation("a malformed message")
    return _Survey(cuts, elements, maps, dataframes_size)


def _skip_rows(frame: bytes, at: int, first_item: int, items: int, most: int) -> tuple[int, int]:
    """Pass over containers that have the header of the one at `at`, and hold only scalars and text.

    Return how many there are in a row, up to `most`, and where the last of them ends.
    """
    header, tag, header_size = frame[at:first_item], frame[at], first_item - at
    sizes, each_item = _SCALAR_SIZE, range(items)
    for row in range(most):
        if frame[at] != tag or (header_size > 1 and not frame.startswith(header, at)):
            return row, at
        end = at + header_size
        try:
            for _ in each_item:
                end += sizes[frame[end]] or _text_size(frame, end)
        except LookupError:  # the caller reads this row by itself, and finds any fault in it
            return row, at
        at = end
    return most, at


def _text_size(frame: bytes, at: int) -> int:
    """Measure an item of text or bytes that has a length field. Any other raises `KeyError`."""
    width = _TEXT_WIDTHS[frame[at]]
    length = frame[at + 1] if width == 1 else int.from_bytes(frame[at + 1 : at + 1 + width])
    return 1 + width + length


def _cut_here(
    cuts: _Cuts, at: int, start: int, left: int, outer: list[tuple[int, int, bool]]
) -> None:
    """Cut the innermost container at `at`, and each one around it at its item that is open."""
    for outer_start, outer_left, _ in reversed(outer):
        cuts.setdefault(start, {})[at] = left
        at, start, left = start, outer_start, outer_left + 1


def _decode_in_pieces(frame: bytes, start: int, cuts: _Cuts, read_dataframe: _ReadDataFrame) -> Any:
    kind, width, length = _HEADERS[frame[start]]
    first = start + 1 + width
    if kind == "extension":  # its data follows the byte for its type
        return read_dataframe(memoryview(frame)[first + 1 : max(cuts[start])])
    length = int.from_bytes(frame[start + 1 : first]) if width else length
    own_cuts = {first: 2 * length if kind == "map" else length} | cuts[start]
    items: list[Any] = []
    for (at, left), (end, left_at_end) in itertools.pairwise(own_cuts.items()):
        if at in cuts:
            items.append(_decode_in_pieces(frame, at, cuts, read_dataframe))
            at, left = max(cuts[at]), left - 1
        items += packing.unpack(b"\xdd" + (left - left_at_end).to_bytes(4) + frame[at:end])
        pause()
    keys_and_values = paced(items)
    return dict(zip(keys_and_values, keys_and_values, strict=True)) if kind == "map" else items
