"""The life of one forked process: confine itself, then run snippets until it is killed."""

import os
from typing import NamedTuple, Protocol

from msgspec import Raw

from sandbox._guest.channel import SOCKET_FD, Channel, decode
from sandbox._guest.confinement import Confinement
from sandbox._wire import bounds
from sandbox._wire.messages import (
    LENGTH,
    CheckState,
    Done,
    Failure,
    Interface,
    Open,
    Ready,
    Restored,
    Run,
    Saved,
    StateChecked,
    Unavailable,
    frame,
)
from sandbox._wire.packing import pack

_QUICK_SNAPSHOT = 2 * bounds.KB
# Encoded ahead of time, as there may be no memory left to do it with.
_OUT_OF_MEMORY = frame(Done(failure=Failure("memory", "")))


class Snapshot(NamedTuple):
    data: bytes
    lost: list[str]
    overflowed: bool
    """Whether something is among `lost` only for want of room."""


class Interpreter(Protocol):
    def reseed(self) -> None: ...

    def declare(self, interface: Interface) -> None: ...

    def run(self, code: bytes, inputs: bytes, number: int) -> Done:
        """Run a snippet, or raise `MemoryError`. None of its code may run after this returns."""

    def save(self, room: int) -> Snapshot: ...

    def restore(self, snapshot: bytes) -> None: ...

    def is_pristine(self) -> bool:
        """Whether snippets have left no state outside their variables."""


class Guest:
    def __init__(
        self, interpreter: Interpreter, channel: Channel, confinement: Confinement
    ) -> None:
        self._engine = interpreter
        self._channel = channel
        self._confinement = confinement
        self._last_snapshot = b""

    def warm_up(self) -> None:
        """Go through a run with nobody waiting.

        In the server, that lets Python finish specializing this code before it is shared. In a
        spare, it takes the page faults of a first run ahead of time.
        """
        request = decode(frame(Run(b"1 + 1", Raw(pack([]))))[LENGTH.size :])
        assert isinstance(request, Run)
        frame(self._answer(request))

    def serve(self, socket_fd: int, memory: int, spare: bool) -> None:
        os.dup2(socket_fd, SOCKET_FD)
        try:
            self._confinement.enter(memory)
        except OSError as error:
            self._channel.send(Unavailable(Confinement.explain(error)))
            return
        self._engine.reseed()
        self._channel.send(Ready(os.getpid()))
        if spare:
            self.warm_up()
        try:
            while True:
                message = self._channel.receive()
                if isinstance(message, Run):
                    self._run(message)
                elif isinstance(message, Open):
                    self._open(message)
                elif isinstance(message, CheckState):
                    self._channel.send(StateChecked(self._engine.is_pristine()))
        except MemoryError:
            os.write(SOCKET_FD, _OUT_OF_MEMORY)

    def _open(self, message: Open) -> None:
        self._confinement.mark_in_use()
        self._engine.declare(message.interface)
        if message.snapshot:
            self._engine.restore(message.snapshot)
            self._channel.send(Restored())

    def _run(self, message: Run) -> None:
        done = self._answer(message)
        self._channel.send(done)
        if not done.saved:
            del done
            self._channel.send(self._saved(self._engine.save(bounds.SNAPSHOT_SIZE)))

    def _answer(self, message: Run) -> Done:
        self._channel.begin_run()
        done = self._engine.run(message.code, bytes(message.inputs), message.number)
        # A small snapshot rides with the reply. A large one follows, so as not to delay it.
        snapshot = self._engine.save(_QUICK_SNAPSHOT)
        if not snapshot.overflowed:
            done.saved = self._saved(snapshot)
        return done

    def _saved(self, snapshot: Snapshot) -> Saved:
        changed = snapshot.data != self._last_snapshot
        self._last_snapshot = snapshot.data
        return Saved(snapshot.data if changed else None, sorted(snapshot.lost))
