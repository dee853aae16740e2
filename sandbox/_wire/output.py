"""Keeps the head and the tail of what a snippet prints.

A guest sends the head in `Print` messages. It writes the rest to a ring buffer in memory that it
shares with the host. So a flood of output costs the host nothing, and its end survives a kill.
"""

import codecs
import struct

from sandbox._wire import bounds
from sandbox._wire.text import omission

HEAD_SIZE = _TAIL_SIZE = bounds.OUTPUT_SIZE // 2
# A guest can be killed after it has copied a piece and before it has counted it. The ring has room
# for one piece more than the tail, so that this overwrites nothing that the host will read.
_PIECE_SIZE = 16 * bounds.KB
_RING_SIZE = _TAIL_SIZE + _PIECE_SIZE
_COUNTS = struct.Struct("QQ")
"""How many bytes, and how many characters, have been written to the ring during this run."""
SHARED_SIZE = _COUNTS.size + _RING_SIZE

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class OutputTail:
    """One guest's ring buffer. The guest appends to it, and the host empties it after each run."""

    def __init__(self, memory: memoryview) -> None:
        self._counts, self._ring = memory[: _COUNTS.size], memory[_COUNTS.size :]

    def append(self, text: bytes) -> None:
        size, characters = _COUNTS.unpack(self._counts)
        done = 0
        while done < len(text):
            at = size % _RING_SIZE
            piece = text[done : done + min(_PIECE_SIZE, _RING_SIZE - at)]
            self._ring[at : at + len(piece)] = piece
            done += len(piece)
            size += len(piece)
            characters += count_characters(piece)
            self._counts[:] = _COUNTS.pack(size, characters)

    def take_after(self, head: bytes, dropped: int, is_head_full: bool) -> str:
        """Return a run's new output, given that of its head. Whatever the guest wrote is safe.

        If the host has `dropped` some characters from the end of the head, the tail is omitted too.
        """
        if not (is_head_full or dropped):
            return head.decode(errors="replace")
        size, characters = _COUNTS.unpack(self._counts)
        self._counts[:] = _COUNTS.pack(0, 0)
        if dropped:
            return head.decode(errors="replace") + omission(dropped + characters)
        if size <= _TAIL_SIZE:
            return (head + self._ring[:size]).decode(errors="replace")
        at = size % _RING_SIZE
        tail = b"".join([self._ring[at:], self._ring[:at]])[-_TAIL_SIZE:]
        # A character that is split at either edge of the gap counts as omitted.
        start, used = codecs.utf_8_decode(head, "replace", False)
        end = tail.lstrip(_CONTINUATION_BYTES).decode(errors="replace")
        omitted = count_characters(head[used:]) + characters - count_characters(tail)
        return start + omission(omitted) + end


def count_characters(text: bytes) -> int:
    """Count the characters that begin in a piece of UTF-8."""
    return len(text if text.isascii() else text.translate(None, _CONTINUATION_BYTES))
