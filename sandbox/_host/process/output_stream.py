"""Passes what a run prints to the host's `on_output` callback, during the run."""

import codecs
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TypeAlias

import anyio

from sandbox._host.base.concurrency import call_function, task_group
from sandbox._wire import bounds

OutputCallback: TypeAlias = Callable[[str], object]

_SECONDS_TO_FINISH = 1
_CUT_SHORT = f"\n[output past {bounds.STREAMED_OUTPUT_SIZE // bounds.MB} MB omitted]\n"


def check_callback(callback: object) -> None:
    if not (callback is None or callable(callback)):
        raise TypeError(f"on_output must be a function, not {type(callback).__name__}")


class OutputStream:
    """Calls the callback in a task of its own, so that a deadline does not interrupt it."""

    def __init__(self, callback: OutputCallback) -> None:
        self._callback = callback
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._room = bounds.STREAMED_OUTPUT_SIZE
        self._pending: list[str] = []
        self._has_text = anyio.Event()
        self._delivered: anyio.Event | None = None
        """Exists while there is text that the callback has not finished with."""

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Deliver text during the block, and for a moment afterwards if a kill has left some."""
        async with task_group() as tasks:
            tasks.start_soon(self._deliver)
            yield
            self._queue(self._decoder.decode(b"", final=True))
            with anyio.move_on_after(_SECONDS_TO_FINISH):
                await self.wait_until_delivered()
            tasks.cancel_scope.cancel()

    def add(self, data: bytes) -> None:
        if self._room < 0:
            return
        self._queue(self._decoder.decode(data[: self._room]))
        self._room -= len(data)
        if self._room < 0:
            self._decoder.reset()
            self._queue(_CUT_SHORT)

    async def wait_until_delivered(self) -> None:
        if self._delivered:
            await self._delivered.wait()

    def _queue(self, text: str) -> None:
        if text:
            self._pending.append(text)
            self._delivered = self._delivered or anyio.Event()
            self._has_text.set()

    async def _deliver(self) -> None:
        while True:
            await self._has_text.wait()
            while self._pending:
                text, self._pending = "".join(self._pending), []
                await call_function(self._callback, [text], {})
            assert self._delivered
            self._delivered.set()
            self._has_text, self._delivered = anyio.Event(), None
