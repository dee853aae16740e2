"""The life of one forked process: confine itself, then run snippets until it is killed."""

import os
from typing import NamedTuple, Protocol

from msgspec import Raw

from sandbox._wire import bounds
from sandbox._wire.messages import (
    LENGTH,
    Done,
    Failure,
    Interface,
    Open,
    Ready,
    Restored,
    Run,
    Saved,
    Survey,
    Surveyed,
    Unavailable,
    frame,
)
from sandbox._wire.packing import pack
from sandbox._worker.confinement import Confinement
from sandbox._worker.link import CHANNEL, Link, decode

_QUICK_SNAPSHOT = 2 * bounds.KB
# Encoded ahead of time, as there may be no memory left to do it with.
_OUT_OF_MEMORY = frame(Done(failure=Failure("memory", "")))


class Snapshot(NamedTuple):
    data: bytes
    lost: list[str]
    overflowed: bool
    """Whether something is among `lost` only for want of room."""


class Engine(Protocol):
    def reseed(self) -> None: ...

    def declare(self, interface: Interface) -> None: ...

    def run(self, code: bytes, inputs: bytes, number: int) -> Done:
        """Run a snippet, or raise `MemoryError`. None of its code may run after this returns."""

    def save(self, room: int) -> Snapshot: ...

    def restore(self, snapshot: bytes) -> None: ...

    def is_pristine(self) -> bool:
        """Whether snippets have left no state outside their variables."""


class Worker:
    def __init__(self, engine: Engine, link: Link, confinement: Confinement) -> None:
        self._engine = engine
        self._link = link
        self._confinement = confinement
        self._last_snapshot = b""

    def rehearse(self) -> None:
        """Go through a run with nobody waiting.

        In the server, that lets Python finish specializing this code before it is shared. In a
        spare, it takes the page faults of a first run ahead of time.
        """
        request = decode(frame(Run(b"1 + 1", Raw(pack([]))))[LENGTH.size :])
        assert isinstance(request, Run)
        frame(self._answer(request))

    def live(self, channel: int, memory: int, spare: bool) -> None:
        os.dup2(channel, CHANNEL)
        try:
            self._confinement.enter(memory)
        except OSError as error:
            self._link.send(Unavailable(Confinement.explain(error)))
            return
        self._engine.reseed()
        self._link.send(Ready(os.getpid()))
        if spare:
            self.rehearse()
        try:
            while True:
                message = self._link.receive()
                if isinstance(message, Run):
                    self._run(message)
                elif isinstance(message, Open):
                    self._open(message)
                elif isinstance(message, Survey):
                    self._link.send(Surveyed(self._engine.is_pristine()))
        except MemoryError:
            os.write(CHANNEL, _OUT_OF_MEMORY)

    def _open(self, message: Open) -> None:
        self._confinement.mark_in_use()
        self._engine.declare(message.interface)
        if message.snapshot:
            self._engine.restore(message.snapshot)
            self._link.send(Restored())

    def _run(self, message: Run) -> None:
        done = self._answer(message)
        self._link.send(done)
        if not done.saved:
            del done
            self._link.send(self._saved(self._engine.save(bounds.SNAPSHOT_SIZE)))

    def _answer(self, message: Run) -> Done:
        self._link.begin_run()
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
