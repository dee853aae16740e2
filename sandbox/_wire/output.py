"""Keeps the head and the tail of what a snippet prints.

A guest sends the head in `Print` messages. It writes the rest to a ring buffer in memory that it
shares with the host. So a flood of output costs the host nothing, and its end survives a kill.

While nobody is waiting for the text, a guest first collects it in a batch. That is in the shared
memory too, so the host finds there whatever a killed guest had not passed on.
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
_TAIL_END = _COUNTS.size + _RING_SIZE
MAY_BATCH, BATCH_OFFSET, BATCH_END = range(3)
"""The words before the batch. The host sets the first. The guest sets the others, to how many bytes
the run printed before the batch, and to the place in the shared memory at which the batch ends."""
BATCH_START = _TAIL_END + 3 * 8
SHARED_SIZE = BATCH_START + _PIECE_SIZE

_WORD = 2**64 - 1
"""The host appends the last batch, after counts that a guest may have forged."""
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class OutputTail:
    """One guest's ring and batch. The guest fills it, and the host empties it after each run."""

    def __init__(self, memory: memoryview) -> None:
        self._counts, self._ring = memory[: _COUNTS.size], memory[_COUNTS.size : _TAIL_END]
        self.words = memory[_TAIL_END:BATCH_START].cast("Q")
        self._batch = memory[BATCH_START:]

    @property
    def size(self) -> int:
        """How many bytes have been appended since the host last emptied it."""
        size: int = _COUNTS.unpack(self._counts)[0]
        return size

    def take_batch(self, received: int) -> bytes:
        """Return what the batch has beyond the run's first `received` bytes, and empty it."""
        start, end = received - self.words[BATCH_OFFSET], self.words[BATCH_END] - BATCH_START
        self.words[BATCH_OFFSET] = self.words[BATCH_END] = 0
        return bytes(self._batch[start:end]) if 0 <= start < end else b""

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
            self._counts[:] = _COUNTS.pack(size & _WORD, characters & _WORD)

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
