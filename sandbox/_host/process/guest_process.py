"""The host's handle on one guest process, which exchanges messages with it and can kill it."""

import select
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count, islice
from typing import Self

import anyio
import anyio.lowlevel
from msgspec import Raw

from sandbox._host.base.errors import GuestLost, SandboxError, SandboxUnavailable
from sandbox._host.base.memory import MemoryAccount
from sandbox._host.process import library_files
from sandbox._host.process.connection import Connection, QuickReplies
from sandbox._host.process.fork_server import Allowance
from sandbox._host.process.fork_servers import servers
from sandbox._host.process.inbox import Inbox, Received
from sandbox._host.process.meter import ProcessMeter
from sandbox._host.process.output import Output
from sandbox._wire import bounds
from sandbox._wire.forking import GuestConfig
from sandbox._wire.messages import (
    Message,
    Print,
    ReadFile,
    Readings,
    Ready,
    Unavailable,
    frame_in_pieces,
)

DIED = "the sandbox's process died: it crashed, or was killed from outside"

_READ_SIZE = 64 * bounds.KB
_WRITE_SIZE = 1 * bounds.MB
"""Even a write that does not block lasts for as long as the guest reads quickly enough."""
_PIECES_AT_ONCE = 64
_PRINTS_AT_ONCE = 32
_NOT_RETURNED = (Print, Readings, ReadFile)
_UNLIMITED = MemoryAccount()
_NO_ROOM = MemoryAccount(limit=0)
_START_ATTEMPTS = 6
_SECONDS_TO_DIE = 5
_live: weakref.WeakSet["GuestProcess"] = weakref.WeakSet()
_have_started: set[GuestConfig] = set()
_SECONDS_BETWEEN_CHECKS = 0.5


class GuestProcess:
    def __init__(self, connection: Connection, dataframes: bool) -> None:
        self.connection, self._socket = connection, connection.socket
        # Closing the socket would not end a guest that is stopped, or that has stopped reading.
        weakref.finalize(self, connection.close).atexit = False
        self.meter = ProcessMeter(connection)
        self.output = Output(connection)
        self.on_readings: Callable[[bytes | None], None] | None = None
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)
        self._quick_replies = QuickReplies(self._socket, self._poll)
        self._unsent: deque[bytes | Raw | memoryview] = deque()
        self._libraries: tuple[str, ...] = ()
        self._inbox = Inbox(dataframes)
        self.take_arguments = self._inbox.take_arguments
        _live.add(self)

    @classmethod
    async def start(cls, config: GuestConfig, allowance: Allowance) -> Self:
        # Try several times, because a waiting spare guest, or its server, may have been killed.
        for _ in range(_START_ATTEMPTS):
            process = cls(await servers.get().fork(config, allowance), config.dataframes)
            try:
                if len(_live) > bounds.PROCESSES:
                    problem = f"only {bounds.PROCESSES:,} sandboxes may be live: close some"
                    raise SandboxUnavailable(problem)
                await process._wait_until_ready()
                _have_started.add(config)
                return process
            except BaseException as error:
                process.close()
                if not isinstance(error, GuestLost):
                    raise
        # If this kind of guest has started before, the fault is not in the installation.
        kind = SandboxUnavailable if config in _have_started else SandboxError
        error_text = servers.get().last_error(config)
        raise kind(
            f"the sandbox's fork server keeps dying before it can start a process{error_text}"
        )

    async def _wait_until_ready(self) -> None:
        self._read()
        # The first message can be trusted, because the guest has not run a snippet yet.
        match await self.receive():
            case Ready(pid, libraries) if not self.gone:
                self.connection.pid, self._libraries = pid, libraries
            case Unavailable(cause, lasting, shortage):
                if lasting and servers.get().retire_server_of(self.connection):
                    raise GuestLost(cause)
                raise SandboxUnavailable(cause) if shortage else SandboxError(cause)
            case _:
                raise GuestLost(DIED)

    @property
    def gone(self) -> bool:
        return self._socket.fileno() < 0 or any(e & select.POLLHUP for _, e in self._poll.poll(0))

    @property
    def is_idle(self) -> bool:
        """Whether the guest is alive and has sent nothing unread, as it should be between runs."""
        return not self._inbox and not self._poll.poll(0)

    def send(self, *messages: Message) -> None:
        """Send what the socket takes now. `receive` sends the rest, under its caller's deadline."""
        for message in messages:
            self._unsent += frame_in_pieces(message)
        self._write()

    async def receive(self, memory: MemoryAccount = _UNLIMITED) -> Received:
        """Return the next message other than `Print`, whose text is kept in `output`.

        A request for a file is answered here, and is not returned either.
        The memory that the message takes is counted in `memory`, for the caller to give back.
        """
        return await self.receive_if_quick() or await self.wait_for_message(memory)

    async def receive_if_quick(self) -> Received | None:
        """Take the first step of `receive`, which needs no deadline. It may give the message."""
        if not (self._quick_replies.are_expected or self._inbox):
            return None  # the second step is about to wait for the socket
        await anyio.lowlevel.checkpoint()
        if self._unsent or self.output.stream:
            return None
        if not self._inbox and self._quick_replies.wait():
            self._read()
        return self._inbox.take_tiny_message(_NOT_RETURNED)

    async def wait_for_message(self, memory: MemoryAccount) -> Received:
        """Take the second step of `receive`, if the first has given nothing."""
        if self._unsent:
            await self.flush()
        started = time.perf_counter()
        for steps in count(1):
            message: Received | None = self._inbox.take_tiny_message()
            if message is None and self._inbox.has_message(memory):
                message = await self._inbox.take_message(memory)
            if message is None:
                if self.output.stream:  # nothing more is read meanwhile, so a flood has to wait
                    await self.output.stream.wait_until_delivered()
                await anyio.wait_readable(self._socket)
                self._read()
            elif type(message) is Print:
                self.output.add(message.text, memory)
                if not steps % _PRINTS_AT_ONCE:
                    await anyio.lowlevel.checkpoint()
            elif type(message) is ReadFile:
                self._unsent.append(await library_files.reply_for(message, self._libraries))
                await self.flush()
            elif type(message) is Readings:
                if self.on_readings:
                    self.on_readings(message.data)
            else:
                break
        if self.output.stream:
            await self.output.stream.wait_until_delivered()
        self._quick_replies.note(time.perf_counter() - started)
        assert message
        return message

    async def flush(self) -> None:
        """Wait until the socket has taken all that `send` was given."""
        while self._unsent:
            await anyio.wait_writable(self._socket)
            self._write()

    def _write(self) -> None:
        try:
            sent = self._socket.sendmsg(self._next_pieces())
            while self._unsent and sent >= len(self._unsent[0]):
                sent -= len(self._unsent.popleft())
            if sent:
                self._unsent[0] = memoryview(self._unsent[0])[sent:]
        except BlockingIOError:
            pass
        except ConnectionError:
            # `_read` reports the lost connection, after it has read the guest's last messages.
            self._unsent.clear()

    def _next_pieces(self) -> Iterator[bytes | Raw | memoryview]:
        room = _WRITE_SIZE
        for piece in islice(self._unsent, _PIECES_AT_ONCE):
            if len(piece) >= room:
                yield memoryview(piece)[:room]
                return
            room -= len(piece)
            yield piece

    def _read(self) -> None:
        try:
            chunk = self._socket.recv(_READ_SIZE)
        except BlockingIOError:
            return
        except ConnectionError:
            chunk = b""
        if not chunk:
            raise GuestLost(DIED)
        self._inbox.add(chunk)

    def kill(self) -> None:
        self.meter.stop()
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
                # The guest's last printed output may still be in the inbox. Any other large message
                # is dropped, so that decoding it does not delay the deadline.
                with suppress(GuestLost):
                    while self._inbox.has_message(_NO_ROOM):
                        if type(message := await self._inbox.take_message(_NO_ROOM)) is Print:
                            self.output.add(message.text, _UNLIMITED)
        finally:
            self.close()

    def close(self) -> None:
        self.meter.stop()
        self._inbox.release()
        self.output.release()
        self.connection.close()
        _live.discard(self)


class Patience:
    """How long the host waits for a guest that is saving or restoring its variables.

    That is not a snippet's work, so no run's timeout covers it. The limit is on CPU time, because a
    healthy guest on a busy machine must not be given up.
    """

    def __init__(self, process: GuestProcess, size: int = 0) -> None:
        """`size` is how many bytes of variables the guest is to be given."""
        self._process = process
        self._cpu_time = process.meter.total_cpu_time()
        self._cpu_limit = self._cpu_time + bounds.SAVING_CPU_TIME + size / bounds.SAVING_SPEED
        self._started = self._last_worked = time.monotonic()

    async def receive(self, memory: MemoryAccount) -> Received:
        """Return the guest's next message, or raise `GuestLost`."""
        while True:
            self._check()
            with anyio.move_on_after(_SECONDS_BETWEEN_CHECKS):
                return await self._process.receive(memory)

    def _check(self) -> None:
        now, cpu_time = time.monotonic(), self._process.meter.total_cpu_time()
        if cpu_time > self._cpu_time:
            self._cpu_time, self._last_worked = cpu_time, now
        is_stuck = now > self._last_worked + bounds.SAVING_SECONDS_WITHOUT_WORK
        is_late = now > self._started + bounds.SAVING_SECONDS
        if is_stuck or is_late or cpu_time > self._cpu_limit:
            raise GuestLost("the sandbox's process took too long over its variables")
