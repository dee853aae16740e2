"""Turns the bytes that a guest sends into messages, within the host's memory for that guest."""

from dataclasses import dataclass
from typing import TypeAlias

import msgspec

from sandbox._host import frames
from sandbox._host.memory import MemoryAccount, MemoryRefused
from sandbox._wire.bounds import TAPE_SIZE
from sandbox._wire.messages import LENGTH, Call, Done, Message, Saved, Start, ToHost
from sandbox._wire.output import HEAD_SIZE

_encode = msgspec.msgpack.Encoder().encode
_TAGS = {_encode(kind.__name__): kind for kind in (Call, Start, Done, Saved)}
_NAME_AT = {kind: 1 + len(tag) for tag, kind in _TAGS.items()}
_TAG_ENDS = LENGTH.size + 1 + max(map(len, _TAGS))
_NO_FRAME = bytearray()
_LARGEST_UNCOUNTED = max(HEAD_SIZE, TAPE_SIZE) + 16


@dataclass(frozen=True)
class Dropped:
    """Stands for a message that the host had no memory for."""

    kind: type[Message] | None
    error: MemoryRefused


Received: TypeAlias = ToHost | Dropped


class Inbox:
    def __init__(self, dataframes: bool = False) -> None:
        self._dataframes = dataframes
        self._buffer = bytearray()
        self._frame: bytearray | None = None
        """The frame that is being decoded, which has been taken out of the buffer."""
        self._frame_memory: MemoryAccount | None = None
        """Counts the frame at the front of the buffer, once it is known to be a large one."""
        self._dropped: Dropped | None = None
        self._bytes_to_drop = 0
        self._last_call = _NO_FRAME
        """The frame of the last call that was taken, until the log has taken it in turn."""

    def __bool__(self) -> bool:
        return bool(self._buffer or self._dropped) or self._frame is not None

    def add(self, chunk: bytes) -> None:
        if dropped := self._bytes_to_drop:
            chunk, self._bytes_to_drop = chunk[dropped:], max(dropped - len(chunk), 0)
        self._buffer += chunk

    def take_tiny_message(self, unless: tuple[type[Message], ...] = ()) -> ToHost | None:
        """Take a short cut, if the next message has arrived, is tiny, and is of no such kind."""
        buffer = self._buffer
        if len(buffer) <= LENGTH.size or self._dropped or self._frame:
            return None
        end = LENGTH.size + LENGTH.unpack_from(buffer)[0]
        if end > len(buffer) or end >= frames.SMALL_FRAME:
            return None
        self._last_call = frame = buffer[LENGTH.size : end]
        message = frames.decode_if_tiny(frame)
        if message is None or type(message) in unless:
            return None
        del buffer[:end]
        return message

    def has_message(self, memory: MemoryAccount) -> bool:
        """Say whether a whole frame has come. A large one is counted or dropped as it begins."""
        if self._frame is not None:
            return True
        if self._dropped:
            return not self._bytes_to_drop
        if len(self._buffer) < LENGTH.size:
            return False
        size: int = LENGTH.unpack_from(self._buffer)[0]
        if size > (frames.MAX_FRAME_WITH_DATAFRAMES if self._dataframes else frames.MAX_FRAME):
            raise frames.violation("a message past the size limit")
        if size >= frames.SMALL_FRAME and not self._frame_memory and len(self._buffer) >= _TAG_ENDS:
            self._admit(size, memory)
            return self.has_message(memory)
        return len(self._buffer) >= LENGTH.size + size

    async def take_message(self, memory: MemoryAccount) -> Received:
        """Decode the frame that has arrived. Its memory stays counted in `memory`."""
        message: Received | None = self._dropped
        if message is None:
            # The frame is kept until it is decoded, so that a cancelled decode does not lose it.
            frame = self._frame = self._take_frame() if self._frame is None else self._frame
            try:
                message = await frames.decode(frame, memory, dataframes=self._dataframes)
            except MemoryRefused as error:
                message = Dropped(_kind_of(frame, 0), error.with_traceback(None))
            self._frame, self._last_call = None, frame if isinstance(message, Call) else _NO_FRAME
        self.release()
        self._dropped = None
        return message

    def take_arguments(self, call: Call) -> memoryview:
        """Return the encoded arguments of the call that was taken last, which follow its name."""
        frame, self._last_call = self._last_call, _NO_FRAME
        return memoryview(frame)[_NAME_AT[type(call)] + len(_encode(call.name)) :]

    def release(self) -> None:
        if self._frame_memory:
            self._frame_memory.give_back()
            self._frame_memory = None

    def _take_frame(self) -> bytearray:
        """Take the first frame off the buffer. Of it and the rest, only the smaller is copied."""
        end = LENGTH.size + LENGTH.unpack_from(self._buffer)[0]
        if 2 * end < len(self._buffer):
            frame = self._buffer[LENGTH.size : end]
            del self._buffer[:end]
            return frame
        frame, self._buffer = self._buffer, self._buffer[end:]
        del frame[end:], frame[: LENGTH.size]
        return frame

    def _admit(self, size: int, memory: MemoryAccount) -> None:
        self._frame_memory = MemoryAccount(memory)
        is_bytes_only = self._buffer.startswith(frames.BYTES_ONLY_PREFIXES, LENGTH.size)
        if is_bytes_only and size <= _LARGEST_UNCOUNTED:
            return  # output and readings are counted where they are kept
        try:
            self._frame_memory.take(size)
        except MemoryRefused as error:
            self._dropped = Dropped(_kind_of(self._buffer, LENGTH.size), error.with_traceback(None))
            self._bytes_to_drop = max(LENGTH.size + size - len(self._buffer), 0)
            del self._buffer[: LENGTH.size + size]


def _kind_of(data: bytearray, start: int) -> type[Message] | None:
    """Read the tag of the message at `start`, which follows the header of a short list."""
    return next((kind for tag, kind in _TAGS.items() if data.startswith(tag, start + 1)), None)
