"""Keeps what a run prints for its result, and passes it to the host's `on_output` callback."""

import codecs
import hashlib
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import TypeAlias

import anyio

from sandbox._host.base.concurrency import call_function, task_group
from sandbox._host.base.memory import MemoryAccount, MemoryRefused
from sandbox._host.process.connection import Connection
from sandbox._wire import bounds
from sandbox._wire.output import BATCH_END, HEAD_SIZE, MAY_BATCH, count_characters

OutputCallback: TypeAlias = Callable[[str], object]

_SECONDS_TO_FINISH = 1
_CUT_SHORT = f"\n[output past {bounds.STREAMED_OUTPUT_SIZE // bounds.MB} MB omitted]\n"


def check_callback(callback: object) -> None:
    if not (callback is None or callable(callback)):
        raise TypeError(f"on_output must be a function, not {type(callback).__name__}")


class Output:
    """The head of a guest's output, which comes in messages. Its connection has the tail."""

    def __init__(self, connection: Connection) -> None:
        self.stream: _Stream | None = None
        """Gets the output as it arrives, during a run that has a callback for it."""
        self._connection = connection
        self._head = bytearray()
        self._room = HEAD_SIZE
        self._hash: hashlib._Hash | None = None
        self._dropped = 0
        """How many characters of the head the host had no memory for."""
        self._memory: MemoryAccount | None = None
        self._taken_from_tail = 0
        """How many bytes of the tail were taken when this run was suspended."""

    def allow_batches(self) -> None:
        """Let the guest hold text back until its next message. This lasts until `take`."""
        self._connection.tail.words[MAY_BATCH] = True

    @asynccontextmanager
    async def streamed_to(self, callback: OutputCallback) -> AsyncIterator[None]:
        """Deliver text during the block, and for a moment afterwards if a kill has left some."""
        self.stream = stream = _Stream(callback)
        try:
            async with task_group() as tasks:
                tasks.start_soon(stream.deliver)
                yield
                stream.add(b"", is_last=True)
                with anyio.move_on_after(_SECONDS_TO_FINISH):
                    await stream.wait_until_delivered()
                tasks.cancel_scope.cancel()
        finally:
            self.stream = None

    def add(self, text: bytes, memory: MemoryAccount) -> None:
        if self.stream:
            self.stream.add(text)
        text = text[: self._room]
        self._room -= len(text)
        self._hash = self._hash or hashlib.sha256()
        self._hash.update(text)
        self._memory = self._memory or MemoryAccount(memory)
        with suppress(MemoryRefused):
            if not self._dropped:
                self._memory.take(2 * len(text))  # a full head may have a tail behind it
                self._head += text
                return
        self._dropped += count_characters(text)

    def digest(self) -> bytes:
        """Return the SHA-256 of the head of the run's output, or nothing if it has no output."""
        return self._hash.digest() if self._hash else b""

    def take(self, *, will_resume: bool = False) -> str:
        tail = self._connection.tail
        tail.words[MAY_BATCH] = False
        if will_resume:
            self._taken_from_tail += tail.size
        elif tail.words[BATCH_END]:
            self._add_last_batch()
        text = tail.take_after(bytes(self._head), self._dropped, not self._room)
        self._head, self._dropped = bytearray(), 0
        if not will_resume:
            self._room, self._hash, self._taken_from_tail = HEAD_SIZE, None, 0
        self.release()
        return text

    def _add_last_batch(self) -> None:
        """Add what a guest had printed, and not yet passed on, when it was killed."""
        tail, room = self._connection.tail, self._room
        if text := tail.take_batch(HEAD_SIZE - room + self._taken_from_tail + tail.size):
            self.add(text, MemoryAccount())
            tail.append(text[room:])

    def release(self) -> None:
        if self._memory:
            self._memory.give_back()
            self._memory = None


class _Stream:
    """Calls the callback in a task of its own, so that a deadline does not interrupt it."""

    def __init__(self, callback: OutputCallback) -> None:
        self._callback = callback
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._room = bounds.STREAMED_OUTPUT_SIZE
        self._pending: list[str] = []
        self._has_text = anyio.Event()
        self._delivered: anyio.Event | None = None
        """Exists while there is text that the callback has not finished with."""

    def add(self, data: bytes, *, is_last: bool = False) -> None:
        if self._room < 0:
            return
        self._queue(self._decoder.decode(data[: self._room], is_last))
        self._room -= len(data)
        if self._room < 0:
            self._queue(_CUT_SHORT)

    async def wait_until_delivered(self) -> None:
        if self._delivered:
            await self._delivered.wait()

    def _queue(self, text: str) -> None:
        if text:
            self._pending.append(text)
            self._delivered = self._delivered or anyio.Event()
            self._has_text.set()

    async def deliver(self) -> None:
        while True:
            await self._has_text.wait()
            while self._pending:
                text, self._pending = "".join(self._pending), []
                await call_function(self._callback, [text], {})
            assert self._delivered
            self._delivered.set()
            self._has_text, self._delivered = anyio.Event(), None
