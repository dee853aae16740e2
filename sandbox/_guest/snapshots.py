"""What a snapshot is made of in both languages.

A snapshot is the byte 0xC1 and then a list in MessagePack. Each item is one variable's encoding,
which depends on the language, or else the key of the part that holds that encoding. A snapshot that
begins with any other byte is in the older form, which is a single encoding of all the variables.

Snapshots are stored and read by later versions, so both forms must stay readable.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from hashlib import sha256
from typing import NamedTuple, TypeAlias

from sandbox._wire.packing import pack, unpack
from sandbox._wire.parts import KEY_LENGTH, SMALLEST_VARIABLE, VARIABLE

_MARK = b"\xc1"
_SMALL_HEADER = 3
LARGEST_OVERHEAD = _SMALL_HEADER + KEY_LENGTH
"""The most that a variable takes in a snapshot and its parts, beyond its own encoding."""


class NotData(Exception):
    """A value holds something that a snapshot cannot."""


class NoRoom(Exception):
    """A value does not fit in what is left of a snapshot's room."""


class Encoding(NamedTuple):
    data: bytes
    refers_to: Collection[str]
    """The variables, among those that were encoded before it, with which it shares an object."""
    is_opaque: bool
    """Whether it holds a DataFrame or a named object, which may lead to any other variable."""


Encode: TypeAlias = Callable[[str, int], Encoding]
"""Encodes the variable of a name in at most so many bytes, or raises `NotData` or `NoRoom`."""

Encodings: TypeAlias = list[bytes | memoryview]


def key_of(kind: str, part: bytes) -> str:
    return kind + sha256(part).hexdigest()


def item_for(encoding: bytes) -> bytes | str:
    """Return what stands for a variable in a snapshot's list."""
    return encoding if len(encoding) < SMALLEST_VARIABLE else key_of(VARIABLE, encoding)


def size_of(encoding: bytes) -> int:
    size = len(encoding)
    return size + (_SMALL_HEADER if size < SMALLEST_VARIABLE else LARGEST_OVERHEAD)


def pack_snapshot(items: Iterable[bytes | str]) -> bytes:
    listed = list(items)
    return _MARK + pack(listed) if listed else b""


def encodings_in(snapshot: bytes, parts: Mapping[str, memoryview]) -> Encodings:
    if not snapshot.startswith(_MARK):
        return [snapshot] if snapshot else []
    items = unpack(memoryview(snapshot)[len(_MARK) :])
    return [parts[item] if isinstance(item, str) else item for item in items]
