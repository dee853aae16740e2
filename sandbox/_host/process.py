"""One guest process, from the host's side."""

import os
import select
import signal
import socket
import time
import weakref
from contextlib import suppress
from typing import Self

import anyio
import anyio.lowlevel

from sandbox._host import fork_servers, frames
from sandbox._host.errors import SandboxError
from sandbox._host.frames import GuestLost
from sandbox._wire import bounds
from sandbox._wire.messages import (
    LENGTH,
    GuestConfig,
    Message,
    Print,
    Ready,
    ToHost,
    Unavailable,
    frame,
)

MAX_PROCESSES = 4096
DIED = "the sandbox's process died: it crashed, or was killed from outside"

_READ_SIZE = 64 * bounds.KB
_QUICK = 0.0001
_NOTHING = memoryview(b"")
_START_ATTEMPTS = 6
_SECONDS_TO_DIE = 5
_live: weakref.WeakSet["GuestProcess"] = weakref.WeakSet()


class GuestProcess:
    def __init__(self, channel: socket.socket) -> None:
        self._socket = channel
        self._poll = select.poll()
        self._poll.register(channel, select.POLLIN)
        self._was_quick = False
        self._unsent = _NOTHING
        self._pid: int | None = None
        self._buffer = bytearray()
        self._output = bytearray()
        _live.add(self)

    @classmethod
    async def start(cls, config: GuestConfig, memory: int) -> Self:
        if len(_live) >= MAX_PROCESSES:
            raise SandboxError(
                f"{MAX_PROCESSES:,} sandboxes are live, which is the most there may be: close some"
            )
        # Spares may have been killed while they waited, and so may their server.
        for _ in range(_START_ATTEMPTS):
            process = cls(await fork_servers.fork(config, memory))
            try:
                await process._greet(config)
            except GuestLost:
                process.close()
            except BaseException:
                process.close()
                raise
            else:
                return process
        raise SandboxError("the sandbox's fork server keeps dying before it can start a process")

    async def _greet(self, config: GuestConfig) -> None:
        self._read()
        # This much can be believed, because no snippet has run yet.
        match await self.receive():
            case Ready(pid) if not self.gone:
                self._pid = pid
            case Unavailable(cause, lasting):
                if lasting:
                    fork_servers.retire(config)
                raise SandboxError(cause)
            case _:
                raise GuestLost(DIED)

    @property
    def gone(self) -> bool:
        return self._socket.fileno() < 0 or any(e & select.POLLHUP for _, e in self._poll.poll(0))

    @property
    def is_idle(self) -> bool:
        """Alive, and with nothing to say, as it must be between runs."""
        return not self._buffer and not self._poll.poll(0)

    def send(self, *messages: Message) -> None:
        """Send what fits now. `receive` sends the rest, under its caller's deadline."""
        self._unsent = memoryview(b"".join(map(frame, messages)))
        self._write()

    async def receive(self) -> ToHost:
        """The next message that is not printed output."""
        while self._unsent:
            await anyio.wait_writable(self._socket)
            self._write()
        await anyio.lowlevel.checkpoint()
        # Going to sleep and waking costs more than a quick guest's whole answer. So one that was
        # quick last time is polled for a moment first.
        patience = time.perf_counter() + _QUICK
        while self._was_quick and not self._buffer and time.perf_counter() < patience:
            self._read()
        while True:
            while (body := self._next_frame()) is None:
                await anyio.wait_readable(self._socket)
                self._read()
            message = await frames.decode(body)
            del self._buffer[: LENGTH.size + len(body)]  # only now: decoding can be cancelled
            if not isinstance(message, Print):
                self._was_quick = time.perf_counter() < patience + _QUICK
                return message
            self._output += message.text[: bounds.OUTPUT_SIZE + 1 - len(self._output)]

    def _write(self) -> None:
        try:
            self._unsent = self._unsent[self._socket.send(self._unsent) :] or _NOTHING
        except BlockingIOError:
            pass
        except ConnectionError:
            self._unsent = _NOTHING  # reading reports it, after whatever the guest said last

    def _read(self) -> None:
        try:
            chunk = self._socket.recv(_READ_SIZE)
        except BlockingIOError:
            return
        except ConnectionError:
            chunk = b""
        if not chunk:
            raise GuestLost(DIED)
        self._buffer += chunk

    def _next_frame(self) -> bytearray | None:
        if len(self._buffer) < LENGTH.size:
            return None
        end = LENGTH.size + LENGTH.unpack_from(self._buffer)[0]
        if end > frames.MAX_FRAME:
            raise frames.violation("a message past the size limit")
        if len(self._buffer) < end:
            return None
        return self._buffer[LENGTH.size : end]

    def take_output(self) -> str:
        output, self._output = self._output, bytearray()
        text = output[: bounds.OUTPUT_SIZE].decode(errors="replace")
        if len(output) > bounds.OUTPUT_SIZE:
            text += f"\n[output cut at the limit of {bounds.OUTPUT_SIZE // bounds.MB} MB]\n"
        return text

    def kill(self) -> None:
        # SIGKILL, because a snippet can catch anything gentler. A guest cannot close its socket,
        # so while that is open the id cannot have passed to another process.
        if self._pid and not self.gone:
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
        self._pid = None

    async def kill_and_wait(self) -> None:
        """Kill it, and read up to end of file, which comes when the process is gone."""
        self.kill()
        try:
            with anyio.move_on_after(_SECONDS_TO_DIE, shield=True):
                with suppress(GuestLost):
                    while True:
                        await anyio.wait_readable(self._socket)
                        self._read()
                # What it printed last may still be in the buffer.
                with suppress(GuestLost):
                    while self._buffer:
                        await self.receive()
        finally:
            self.close()

    def close(self) -> None:
        self.kill()
        self._socket.close()
        _live.discard(self)
