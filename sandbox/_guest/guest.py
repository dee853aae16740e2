"""A guest's main loop: it confines itself, and then runs snippets until it is killed."""

import os
from collections.abc import Callable, Mapping
from typing import Protocol, TypeVar

import msgspec
from msgspec import Raw

from sandbox._guest.channel import SMALL_READ, SOCKET_FD, Channel, decode, plain_read, plain_write
from sandbox._guest.confinement.confiner import Confinement, GuestAllowance
from sandbox._guest.saver import Saver
from sandbox._guest.snapshots import OldFormat, State
from sandbox._wire import bounds
from sandbox._wire.forking import is_shortage
from sandbox._wire.messages import (
    CheckCode,
    CodeChecked,
    Compare,
    Done,
    Failure,
    Interface,
    Message,
    Open,
    Ready,
    Restore,
    Return,
    RunCode,
    Save,
    SetupDone,
    Unavailable,
    frame,
)
from sandbox._wire.packing import pack

T = TypeVar("T")
# This reply is encoded ahead of time, because there may be no memory left when it is needed.
_OUT_OF_MEMORY = frame(Done(failure=Failure("memory", "")))


class Interpreter(Protocol):
    """What a guest needs from a language."""

    REHEARSAL: tuple[bytes, bytes]
    """Snippets that take the usual paths, and together leave nothing behind.

    Each may call the host's function `tool` once, which gives 1.
    """

    @property
    def state(self) -> State: ...

    @property
    def old_format(self) -> OldFormat: ...

    def after_fork(self) -> None: ...

    def reseed(self, seed: bytes) -> None:
        """Seed the random generators, except for those that a snippet has seeded itself."""

    def declare(self, interface: Interface) -> None: ...

    def set_up(self, code: bytes, modules: Mapping[str, bytes]) -> Failure | None:
        """Make the host's modules available, and run its setup, or raise `MemoryError`."""

    def check(self, request: CheckCode) -> CodeChecked: ...

    def run(self, request: RunCode) -> Done:
        """Run a snippet or call a function, or raise `MemoryError`. No code runs on afterwards.

        Empty the request's `inputs` and `arguments` before the code starts, which frees the memory
        of the host's message.
        """


class Guest:
    def __init__(
        self, interpreter: Interpreter, channel: Channel, confinement: Confinement
    ) -> None:
        self._interpreter = interpreter
        self._channel = channel
        self._confinement = confinement
        self._saver = self._new_saver()
        self._interface: Interface | None = None
        messages: list[Message] = [Open(Interface({"tool": None}))]
        for code in interpreter.REHEARSAL:
            run = RunCode(code, Raw(pack([])), reseed=True)
            messages += [CheckCode(code, is_quick=True), run, Return(Raw(pack(1)))]
        self._rehearsal = [msgspec.msgpack.encode(each) for each in (*messages, Open(Interface()))]

    def rehearse(self) -> None:
        """Go through a guest's first exchange, with no host.

        A spare guest does so to have its page faults ahead of time. The fork server does so because
        Python writes to its bytecode and caches during the first few runs of any code. If that is
        left to the guests, each of them has to copy the pages that hold those.
        """
        was_connected, self._channel.connected = self._channel.connected, False
        self._channel.unread += map(decode, self._rehearsal)
        while self._channel.unread:
            self._serve_next_message()
        self._channel.connected = was_connected
        self._saver = self._new_saver()

    def _new_saver(self) -> Saver:
        return Saver(self._interpreter.state, self._interpreter.old_format, self._channel)

    def fork(self, socket_fd: int, tail_fd: int, allowance: GuestAllowance, spare: bool) -> None:
        """Start a guest. This returns only in the fork server."""
        if self._confinement.fork(allowance):
            try:
                self._serve(socket_fd, tail_fd, allowance, spare)
            finally:
                os._exit(0)

    def _serve(self, socket_fd: int, tail_fd: int, allowance: GuestAllowance, spare: bool) -> None:
        os.dup2(socket_fd, SOCKET_FD)
        try:
            self._channel.share_memory(tail_fd)
            self._confinement.enter(allowance)
        except OSError as error:
            refusal = Unavailable(Confinement.explain(error), shortage=is_shortage(error))
            plain_write(SOCKET_FD, frame(refusal))
            return
        self._channel.connected = True
        self._interpreter.after_fork()
        self._reseed(True)
        self._channel.send(Ready(os.getpid(), self._channel.libraries))
        if spare:
            self.rehearse()
        try:
            while True:
                self._serve_next_message()
        except MemoryError:
            plain_write(SOCKET_FD, _OUT_OF_MEMORY)
            # The host can measure only a live process, so this one waits to be killed.
            # The host may still be sending a large message, which has to be read to its end.
            while plain_read(SOCKET_FD, SMALL_READ):
                pass

    def _serve_next_message(self) -> None:
        message = self._channel.receive()
        if isinstance(message, RunCode):
            self._channel.send(self._answer(message))
        elif isinstance(message, Save):
            self._saver.save(message)
        elif isinstance(message, CheckCode):
            self._check(message)
        elif isinstance(message, Open):
            self._open(message)
        elif isinstance(message, Restore):
            self._channel.send(self._saver.restore(message))
        elif isinstance(message, Compare):
            self._channel.send(self._saver.compare(message))

    def _open(self, message: Open) -> None:
        if self._channel.connected:
            self._confinement.mark_in_use()
        if message.interface != self._interface:
            self._interface = message.interface
            self._interpreter.declare(message.interface)
        if message.setup or message.modules:
            self._channel.send(SetupDone(self._set_up(message)))

    def _set_up(self, message: Open) -> Failure | None:
        self._channel.begin_run(1)
        try:
            return self._running(
                lambda: self._interpreter.set_up(message.setup, message.modules), message.tape, True
            )
        except MemoryError:
            return Failure("memory", "it ran out of memory")

    def _reseed(self, wanted: bool) -> None:
        if seed := self._channel.tape.seed(wanted):
            self._interpreter.reseed(seed)

    def _check(self, message: CheckCode) -> None:
        try:
            found = self._interpreter.check(message)
        except MemoryError:
            failure = Failure("memory", "there is not enough memory to compile the code")
            found = CodeChecked([] if message.is_quick else [failure])
        found.failures = sorted(found.failures, key=lambda failure: failure.line or 0)
        del found.failures[bounds.CHECKED_ERRORS :]
        self._channel.send(found)

    def _answer(self, message: RunCode) -> Done:
        self._channel.begin_run(message.max_concurrent_calls, message.streams_output)
        done = self._running(lambda: self._interpreter.run(message), message.tape, message.reseed)
        # If there is much to save, the host asks for it after the reply.
        done.saved = self._saver.save_in_reply()
        return done

    def _running(self, work: Callable[[], T], tape: bytes, reseed: bool) -> T:
        """Do some work during which a snippet's code may use the clocks and talk to the host."""
        self._channel.tape.begin_run(tape)
        self._reseed(reseed)
        self._channel.lock.release()
        try:
            return work()
        finally:
            self._channel.lock.acquire()
            self._channel.tape.end_run()
