"""Turns the bytes that a guest sends into messages, within the host's memory for that guest."""

import io
from dataclasses import dataclass
from typing import TypeAlias, TypeGuard

import msgspec

from sandbox._host.base.errors import violation
from sandbox._host.base.memory import MemoryAccount, MemoryRefused
from sandbox._host.values import frames
from sandbox._wire.bounds import TAPE_SIZE
from sandbox._wire.messages import (
    LARGEST_PART,
    LENGTH,
    Call,
    CancelStarted,
    Done,
    Message,
    Request,
    Saved,
    Start,
    ToHost,
    Wait,
)
from sandbox._wire.output import HEAD_SIZE

_encode = msgspec.msgpack.Encoder().encode
_TAGS = {_encode(kind.__name__): kind for kind in (Call, Start, Done, Saved)}
_NAME_AT = {kind: 1 + len(tag) for tag, kind in _TAGS.items()}
_TAG_ENDS = LENGTH.size + 1 + max(map(len, _TAGS))
_REQUESTS = frozenset({Call, Start, CancelStarted, Wait})
_LARGEST_UNCOUNTED = max(HEAD_SIZE, TAPE_SIZE, LARGEST_PART) + 16


@dataclass(frozen=True)
class Dropped:
    """Stands for a message that the host had no memory for."""

    kind: type[Message] | None
    error: MemoryRefused


Received: TypeAlias = ToHost | Dropped


def is_request(message: Received) -> TypeGuard[Request | Dropped]:
    return (message.kind if type(message) is Dropped else type(message)) in _REQUESTS


class Inbox:
    def __init__(self, dataframes: bool) -> None:
        self._dataframes = dataframes
        self._buffer = bytearray()
        self._front: io.BytesIO | Dropped | None = None
        """The frame that comes before those in the buffer, once it has been taken out of it."""
        self._bytes_to_come = 0
        """How much of that frame has not arrived yet."""
        self._frame_memory: MemoryAccount | None = None
        """Counts that frame, if it is a large one."""
        self._last_call: bytes | bytearray = b""
        """The frame of the last call that was taken, until the log has taken it too."""

    def __bool__(self) -> bool:
        return bool(self._buffer or self._front)

    def add(self, chunk: bytes) -> None:
        if to_come := self._bytes_to_come:
            self._add_to_front(chunk[:to_come])
            chunk = chunk[to_come:]
        self._buffer += chunk

    def take_tiny_message(self, unless: tuple[type[Message], ...] = ()) -> ToHost | None:
        """Take a short cut, if the next message has arrived, is tiny, and is of no such kind."""
        buffer = self._buffer
        if len(buffer) <= LENGTH.size or self._front:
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
        if not self._front and len(self._buffer) >= LENGTH.size:
            size: int = LENGTH.unpack_from(self._buffer)[0]
            if size > (frames.MAX_FRAME_WITH_DATAFRAMES if self._dataframes else frames.MAX_FRAME):
                raise violation("a message past the size limit")
            end = LENGTH.size + size
            if len(self._buffer) >= min(end, _TAG_ENDS):
                self._front, self._bytes_to_come = self._admit(size, memory), size
                self._add_to_front(self._buffer[LENGTH.size : end])
                del self._buffer[:end]
        return self._front is not None and not self._bytes_to_come

    async def take_message(self, memory: MemoryAccount) -> Received:
        """Decode the frame that has arrived. Its memory stays counted in `memory`."""
        assert self._front
        message: Received
        if isinstance(self._front, Dropped):
            message = self._front
        else:
            frame = self._front.getvalue()
            try:
                message = await frames.decode(frame, memory, dataframes=self._dataframes)
            except MemoryRefused as error:
                message = Dropped(_kind_of(frame, 0), error.with_traceback(None))
            self._last_call = frame if isinstance(message, Call) else b""
        # The frame is kept until now, so that a cancelled decode does not lose it.
        self._front = None
        self.release()
        return message

    def take_arguments(self, call: Call) -> memoryview:
        """Return the encoded arguments of the call that was taken last, which follow its name."""
        frame, self._last_call = self._last_call, b""
        return memoryview(frame)[_NAME_AT[type(call)] + len(_encode(call.name)) :]

    def release(self) -> None:
        if self._frame_memory:
            self._frame_memory.give_back()
            self._frame_memory = None

    def _admit(self, size: int, memory: MemoryAccount) -> io.BytesIO | Dropped:
        """Return a buffer for the first frame in the buffer, unless there is no memory for it."""
        # Output, readings and parts are counted where they are kept.
        is_bytes_only = self._buffer.startswith(frames.BYTES_ONLY_PREFIXES, LENGTH.size)
        if size >= frames.SMALL_FRAME and not (is_bytes_only and size <= _LARGEST_UNCOUNTED):
            self._frame_memory = MemoryAccount(memory)
            try:
                self._frame_memory.take(size)
            except MemoryRefused as error:
                return Dropped(_kind_of(self._buffer, LENGTH.size), error.with_traceback(None))
        # `bytearray(size)` would write every zero. `BytesIO` uses these bytes without copying them.
        return io.BytesIO(bytes(size))

    def _add_to_front(self, part: bytes | bytearray) -> None:
        self._bytes_to_come -= len(part)
        if isinstance(self._front, io.BytesIO):
            self._front.write(part)


def _kind_of(data: bytes | bytearray, start: int) -> type[Message] | None:
    """Read the tag of the message at `start`, which follows the header of a short list."""
    return next((kind for tag, kind in _TAGS.items() if data.startswith(tag, start + 1)), None)
