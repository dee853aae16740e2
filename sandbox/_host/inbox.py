"""Turns the bytes that a guest sends into messages, within the host's memory for that guest."""

from dataclasses import dataclass
from typing import TypeAlias

import msgspec

from sandbox._host import frames
from sandbox._host.memory import MemoryAccount, MemoryRefused
from sandbox._wire.messages import LENGTH, Call, Done, Message, Saved, ToHost
from sandbox._wire.output import HEAD_SIZE

_TAGS = {msgspec.msgpack.encode(kind.__name__): kind for kind in (Call, Done, Saved)}
_TAG_ENDS = LENGTH.size + 1 + max(map(len, _TAGS))
_LARGEST_PRINT = HEAD_SIZE + 16


@dataclass(frozen=True)
class Dropped:
    """Stands for a message that the host had no memory for."""

    kind: type[Message] | None
    error: MemoryRefused


Received: TypeAlias = ToHost | Dropped


class Inbox:
    def __init__(self) -> None:
        self._buffer = bytearray()
        self._frame_memory: MemoryAccount | None = None
        """Counts the frame at the front of the buffer, once it is known to be a large one."""
        self._dropped: Dropped | None = None
        self._bytes_to_drop = 0

    def __bool__(self) -> bool:
        return bool(self._buffer or self._dropped)

    def add(self, chunk: bytes) -> None:
        dropped = min(self._bytes_to_drop, len(chunk))
        self._bytes_to_drop -= dropped
        self._buffer += chunk[dropped:]

    def has_message(self, memory: MemoryAccount) -> bool:
        """Say whether a whole frame has come. A large one is counted or dropped as it begins."""
        if self._dropped:
            return not self._bytes_to_drop
        if len(self._buffer) < LENGTH.size:
            return False
        size: int = LENGTH.unpack_from(self._buffer)[0]
        if size > frames.MAX_FRAME:
            raise frames.violation("a message past the size limit")
        if size >= frames.SMALL_FRAME and not self._frame_memory and len(self._buffer) >= _TAG_ENDS:
            self._admit(size, memory)
            return self.has_message(memory)
        return len(self._buffer) >= LENGTH.size + size

    async def take_message(self, memory: MemoryAccount) -> Received:
        """Decode the frame that has arrived. Its memory stays counted in `memory`."""
        message: Received | None = self._dropped
        if message is None:
            end = LENGTH.size + LENGTH.unpack_from(self._buffer)[0]
            try:
                message = await frames.decode(self._buffer[LENGTH.size : end], memory)
            except MemoryRefused as error:
                message = Dropped(self._kind(), error.with_traceback(None))
            # The frame stays in the buffer until now, so that a cancelled decode does not lose it.
            del self._buffer[:end]
        self.release()
        self._dropped = None
        return message

    def release(self) -> None:
        if self._frame_memory:
            self._frame_memory.give_back()
            self._frame_memory = None

    def _admit(self, size: int, memory: MemoryAccount) -> None:
        self._frame_memory = MemoryAccount(memory)
        if size <= _LARGEST_PRINT and self._buffer.startswith(frames.PRINT_PREFIX, LENGTH.size):
            return  # output is counted where it is kept
        try:
            self._frame_memory.take(size)
        except MemoryRefused as error:
            self._dropped = Dropped(self._kind(), error.with_traceback(None))
            self._bytes_to_drop = max(LENGTH.size + size - len(self._buffer), 0)
            del self._buffer[: LENGTH.size + size]

    def _kind(self) -> type[Message] | None:
        """Read a frame's tag, which follows its length and the header of a short list."""
        tags = (tag for tag in _TAGS if self._buffer.startswith(tag, LENGTH.size + 1))
        return _TAGS.get(next(tags, b""))
