"""The host's handle on one guest process, which exchanges messages with it and can kill it."""

import select
import time
import weakref
from contextlib import suppress
from typing import Self

import anyio
import anyio.lowlevel

from sandbox._host import frames
from sandbox._host.connection import Connection
from sandbox._host.errors import SandboxError, SandboxUnavailable
from sandbox._host.fork_servers import servers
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
from sandbox._wire.output import HEAD_SIZE

MAX_PROCESSES = 4096
DIED = "the sandbox's process died: it crashed, or was killed from outside"

_READ_SIZE = 64 * bounds.KB
_SECONDS_TO_POLL = 0.0001
_NOTHING = memoryview(b"")
_START_ATTEMPTS = 6
_SECONDS_TO_DIE = 5
_live: weakref.WeakSet["GuestProcess"] = weakref.WeakSet()
_have_started: set[GuestConfig] = set()


class GuestProcess:
    def __init__(self, connection: Connection) -> None:
        self.connection, self._socket = connection, connection.socket
        # Closing the socket would not end a guest that is paused, or that has stopped reading.
        weakref.finalize(self, connection.close).atexit = False
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)
        self._was_quick = False
        self._unsent = _NOTHING
        self._buffer = bytearray()
        self._output_head = bytearray()
        _live.add(self)

    @classmethod
    async def start(cls, config: GuestConfig, memory: int) -> Self:
        # Try several times, because a waiting spare guest, or its server, may have been killed.
        for _ in range(_START_ATTEMPTS):
            process = cls(await servers.get().fork(config, memory))
            try:
                if len(_live) > MAX_PROCESSES:
                    raise SandboxUnavailable(
                        f"only {MAX_PROCESSES:,} sandboxes may be live: close some"
                    )
                await process._wait_until_ready()
            except GuestLost:
                process.close()
            except BaseException:
                process.close()
                raise
            else:
                _have_started.add(config)
                return process
        # If this kind of guest has started before, the fault is not in the installation.
        kind = SandboxUnavailable if config in _have_started else SandboxError
        raise kind("the sandbox's fork server keeps dying before it can start a process")

    async def _wait_until_ready(self) -> None:
        self._read()
        # The first message can be trusted, because the guest has not run a snippet yet.
        match await self.receive():
            case Ready(pid) if not self.gone:
                self.connection.pid = pid
            case Unavailable(cause, lasting, shortage):
                if lasting:
                    servers.get().retire_server_of(self.connection)
                raise SandboxUnavailable(cause) if shortage else SandboxError(cause)
            case _:
                raise GuestLost(DIED)

    @property
    def gone(self) -> bool:
        return self._socket.fileno() < 0 or any(e & select.POLLHUP for _, e in self._poll.poll(0))

    @property
    def is_idle(self) -> bool:
        """Whether the guest is alive and has sent nothing unread, as it should be between runs."""
        return not self._buffer and not self._poll.poll(0)

    def send(self, *messages: Message) -> None:
        """Send what the socket takes now. `receive` sends the rest, under its caller's deadline."""
        self._unsent = memoryview(b"".join(map(frame, messages)))
        self._write()

    async def receive(self) -> ToHost:
        """Return the next message other than `Print`, whose text is kept for `take_output`."""
        while self._unsent:
            await anyio.wait_writable(self._socket)
            self._write()
        await anyio.lowlevel.checkpoint()
        # Waiting on the event loop takes longer than a fast guest needs to reply. So if the last
        # reply came quickly, poll the socket for a moment before waiting.
        poll_until = time.perf_counter() + _SECONDS_TO_POLL
        while self._was_quick and not self._buffer and time.perf_counter() < poll_until:
            self._read()
        while True:
            while (body := self._next_frame()) is None:
                await anyio.wait_readable(self._socket)
                self._read()
            message = await frames.decode(body)
            # The frame stays in the buffer until now, so that a cancelled decode does not lose it.
            del self._buffer[: LENGTH.size + len(body)]
            if not isinstance(message, Print):
                self._was_quick = time.perf_counter() < poll_until + _SECONDS_TO_POLL
                return message
            self._output_head += message.text[: HEAD_SIZE - len(self._output_head)]

    def _write(self) -> None:
        try:
            self._unsent = self._unsent[self._socket.send(self._unsent) :] or _NOTHING
        except BlockingIOError:
            pass
        except ConnectionError:
            # `_read` reports the lost connection, after it has read the guest's last messages.
            self._unsent = _NOTHING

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
        head, self._output_head = self._output_head, bytearray()
        return self.connection.tail.take_after(bytes(head))

    def kill(self) -> None:
        self.connection.kill()

    async def kill_and_wait(self) -> None:
        """Kill the guest, and read its socket until end of file shows that the process is gone."""
        self.kill()
        try:
            with anyio.move_on_after(_SECONDS_TO_DIE, shield=True):
                with suppress(GuestLost):
                    while True:
                        await anyio.wait_readable(self._socket)
                        self._read()
                # The guest's last printed output may still be in the buffer.
                with suppress(GuestLost):
                    while self._buffer:
                        await self.receive()
        finally:
            self.close()

    def close(self) -> None:
        self.connection.close()
        _live.discard(self)
