"""A session's guest, and the state from which another can be made: variables, files and log."""

import errno
import math
import os
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from typing import Final, Literal, TypeAlias

import anyio
from msgspec import Raw

from sandbox._host.base.errors import GuestLost, SandboxError, SandboxUnavailable, violation
from sandbox._host.base.limits import Limits
from sandbox._host.base.memory import MemoryAccount
from sandbox._host.base.per_process import PerProcess
from sandbox._host.files.mounts import Mounted
from sandbox._host.files.session_files import Collected, SessionFiles
from sandbox._host.process.fork_server import Allowance
from sandbox._host.process.fork_servers import servers
from sandbox._host.process.guest_config import with_folder
from sandbox._host.process.guest_process import GuestProcess, Patience
from sandbox._host.process.inbox import Received
from sandbox._host.session.host_code import HostCode, run_setup
from sandbox._host.session.progress import RunProgress
from sandbox._host.session.request import run_message
from sandbox._host.state.log_entries import Outcome, Replaced, SetUp, Unreplayable
from sandbox._host.state.session_log import SessionLog
from sandbox._host.state.snapshots import ArrivingSnapshot, SavedVariables, SessionState
from sandbox._host.values.result import Result, SnippetError
from sandbox._wire import bounds
from sandbox._wire.forking import GuestConfig
from sandbox._wire.messages import (
    Compare,
    Done,
    FindPart,
    Interface,
    Message,
    Open,
    Part,
    Restore,
    Restored,
    RunCode,
)

_NOT_SAVED = (
    "the sandbox's process died, or the host forked, before the previous run's variables were "
    "saved, so they are as that run found them; this snippet was not run"
)
_DISK_IS_FULL = (os.strerror(errno.ENOSPC), os.strerror(errno.EFBIG))


class _Phase(Enum):
    ABSENT = auto()
    """There is no process."""
    STARTED = auto()
    """There is a process, which has not been given the setup or the variables."""
    READY = auto()
    """The process holds the variables. It is running a snippet, or waiting for the next."""


_GuestState: TypeAlias = _Phase | RunProgress | ArrivingSnapshot
"""A guest in one of the other two states is suspended in that run, or is sending that snapshot.

    ABSENT -> STARTED -> READY <-> RunProgress
                         READY <-> ArrivingSnapshot

A kill leads from any state to `ABSENT`.
"""


class SessionGuest:
    """A session's current process, and all that it takes to replace it.

    Only its own methods change its state. The variables, the files and the log outlive a process.
    Use it in `async with`, which admits one task at a time. Outside, the process counts as idle.
    """

    def __init__(
        self,
        config: GuestConfig,
        limits: Limits,
        host_code: HostCode | None,
        state: SessionState,
        file_memory: MemoryAccount | None = None,
    ) -> None:
        self.limits: Final = limits
        self.host_code: Final = host_code
        # The task that holds the lock at a fork does not run in the child, and cannot release it.
        self._lock = PerProcess(partial(anyio.Lock, fast_acquire=True))
        self.files: Final = SessionFiles(limits.disk, is_confined=config.isolation == "kernel")
        self._config = config if state.files is None else with_folder(config)
        if state.files is not None:
            self.files.add(state.files, state.mounts)
        self._state: _GuestState = _Phase.ABSENT
        self._process: GuestProcess | None = None
        self._is_closed = False
        self._ends_at_close: anyio.CancelScope | None = None
        self._deadline: anyio.CancelScope | None = None
        self.timeout = math.inf
        """The seconds that the current run was last given."""
        self._memory = MemoryAccount()
        """The account that the last run was given."""
        self._file_memory = file_memory
        """Counts the files that snippets make, in place of that."""
        self.marker = b""
        """The current run's `RunCode.marker`, which its replay needs too."""
        self._allowance = Allowance(limits.memory or 0, timezone=state.timezone)
        """What the current process was started with."""
        self._declared = Interface()
        """The names that the current process has been told to define."""
        self._needs_spares = self._needs_seeds = False
        self._assigned: list[str] = []
        """The variables that the last run set."""
        self.saved, self.log = SavedVariables(state.variables), SessionLog(self._config)
        self._outcome: Outcome | None = None
        """How a run ended, until the host has its variables and files, and logs that it has."""
        try:
            if state.log:
                self.log.adopt(state.log)
            if run := self.log.unfinished:
                self.saved.inputs.mark_sent(run.held_inputs.keys() - self.log.replaced("input"))
        except Unreplayable:  # a log that cannot be read is as good as none
            self.log = SessionLog(self._config)
        self._is_replaced = bool(self.saved.snapshot or self.saved.unsaved)
        """Whether a guest that had run a snippet is gone, until a result has reported that."""
        self.saved.lose_guest()

    async def __aenter__(self) -> None:
        await self._lock.get().acquire()
        if self._process:
            self._process.connection.mark_busy()

    async def __aexit__(self, *_: object) -> None:
        if self._process:
            self._process.connection.mark_idle()
        self._lock.get().release()

    @property
    def config(self) -> GuestConfig:
        return self._config

    @property
    def process(self) -> GuestProcess | None:
        return self._process

    @property
    def is_mid_run(self) -> bool:
        """Whether the log ends in the middle of a run, with or without a process that is in it."""
        return self.log.unfinished is not None and self._outcome is None

    @property
    def is_suspended(self) -> bool:
        return type(self._state) is RunProgress

    @property
    def is_saving(self) -> bool:
        return type(self._state) is ArrivingSnapshot

    @property
    def is_replaced(self) -> bool:
        """Whether a process that held the variables has been killed, or has died, unreported."""
        process = self._process if self._holds_variables else None
        return self._is_replaced or (process is not None and process.gone)

    @property
    def _memory_for_files(self) -> MemoryAccount:
        return self._file_memory or self._memory

    @property
    def _holds_variables(self) -> bool:
        return self._state is not _Phase.ABSENT and self._state is not _Phase.STARTED

    def set_timeout(self, seconds: float | None) -> None:
        """Give the run that is under way, or else the next, this long or the sandbox's timeout."""
        self.timeout = (self.limits.timeout or math.inf) if seconds is None else seconds
        if self._deadline:
            self._deadline.deadline = anyio.current_time() + self.timeout
            if self._process:
                self._process.meter.set_time_left(self.timeout)

    def check_open(self) -> None:
        if self._is_closed:
            raise SandboxError("this sandbox is closed: make a new one")

    async def close(self) -> None:
        """Refuse all further work, stop any that is under way, and wait until it has ended."""
        self._is_closed = True
        if not self._lock.get().locked():
            return
        if self._ends_at_close:
            self._ends_at_close.cancel()
        try:
            with anyio.CancelScope(shield=True):
                async with self:
                    pass
        finally:  # asyncio's own cancellation passes the shield, and the run may yet succeed
            if self._process:
                self._process.kill()

    @contextmanager
    def until_closed(self, seconds: float = math.inf) -> Iterator[anyio.CancelScope]:
        try:
            with anyio.move_on_after(seconds) as self._ends_at_close:
                if self._is_closed:
                    self._ends_at_close.cancel()
                yield self._ends_at_close
        finally:
            self._ends_at_close = self._deadline = None

    @contextmanager
    def until_deadline(self, seconds: float) -> Iterator[None]:
        """Do the same for a run's own work, whose deadline `set_timeout` can move."""
        with self.until_closed(seconds) as self._deadline:
            yield

    def add_files(self, files: Mapping[str, bytes], mounts: Mapping[str, Mounted]) -> None:
        config, before = with_folder(self._config), self.files.as_bytes()
        self.files.add(files, mounts)
        self._config = config
        self._log_replaced("file", before, self.files.as_bytes())

    def add_inputs(self, packed: Mapping[str, bytes]) -> None:
        before = dict(self.saved.inputs.packed)
        self.saved.add_inputs(packed)
        self._log_replaced("input", before, self.saved.inputs.packed)

    def _log_replaced(
        self, kind: Literal["file", "input"], before: Mapping[str, bytes], now: Mapping[str, bytes]
    ) -> None:
        for name in sorted({*before, *now}) if self.is_mid_run else ():
            if before.get(name) != now.get(name):
                self.log.note(Replaced(kind, name, before.get(name)))

    async def make_ready(
        self, interface: Interface, memory: MemoryAccount | None = None
    ) -> GuestProcess:
        """Make sure that a live guest holds the variables, and that the host has their snapshot.

        A run that is unfinished is abandoned. If this raises `GuestLost`, there is no process.
        """
        try:
            if self.log.unfinished:
                await self.collect_snapshot()
                if self.is_mid_run:
                    await self.discard()
                await self.collect_files_for_later()
            if self._process and not self._process.is_idle:
                await self.discard()
            if self._config.folder and self._holds_variables:
                await self._prepare_folder()
            if memory:
                self.log.count_in(memory)
            self.check_open()
            if self._process and self._state is _Phase.READY:
                return self._process
            await self.collect_files_for_later()  # a run may have been cancelled
            return await self.restore(interface)
        except GuestLost:
            await self.discard()
            raise
        except BaseException:
            await self.discard_after_interruption()
            raise

    async def start(self) -> GuestProcess:
        self.check_open()
        if self._config.folder:
            await self._prepare_folder()
        if self._process is None:
            self._process = await GuestProcess.start(self._config, self._allowance)
            self._state = _Phase.STARTED
            # A guest with a folder cannot be forked before its folder is known.
            self._needs_spares, self._needs_seeds = not self._config.folder, True
        return self._process

    async def _prepare_folder(self) -> None:
        self.check_open()
        folder = await self.files.prepare()
        allowance = self._allowance._replace(
            disk=self.limits.disk or 0, folder=folder, grants=self.files.grants
        )
        if allowance != self._allowance:
            await self.collect_snapshot_or_lose_all()
            await self.end_process()
            self._allowance = allowance

    async def _set_up(self, interface: Interface) -> GuestProcess:
        """Start a guest, and have it run the setup with the readings that the last one's took."""
        process = await self.start()
        self._state, self._declared = _Phase.READY, interface
        if not (host_code := self.host_code):
            self.log.set_up = None
            process.send(Open(interface))
            return process
        earlier = self.log.set_up
        readings = earlier.readings if earlier and earlier.digest == host_code.digest else b""
        try:
            taken = await run_setup(process, interface, host_code, readings, self.limits.timeout)
        except SandboxUnavailable:
            raise
        except SandboxError:
            self.check_open()
            if not readings:
                raise
            self.log.set_up = None  # it may have needed other readings this time
            await self.end_process()
            return await self._set_up(interface)
        self.log.set_up = SetUp(host_code.digest, taken)
        return process

    async def restore(self, interface: Interface) -> GuestProcess:
        """Have a new guest run the setup, and then take the variables from the snapshot."""
        process, saved = await self._set_up(interface), self.saved
        if saved.snapshot:
            reply = await self.ask_about_snapshot(Restore(saved.snapshot, saved.data_only))
            if not isinstance(reply, Restored):
                self.check_open()
                saved.lose_snapshot()
                raise GuestLost("the variables could not be restored, and are all lost")
            saved.restored(reply.kept, reply.lost)
        return process

    async def ask_about_snapshot(
        self, request: Restore | Compare, parts: Mapping[str, bytes] | None = None
    ) -> Received | None:
        """Send a request, and the parts that the guest asks for. Return its reply, if any comes."""
        process, parts = self._process, self.saved.parts if parts is None else parts
        assert process
        process.send(request)
        patience = Patience(process, sum(map(len, parts.values())))
        try:
            with MemoryAccount(self._memory) as memory:
                while isinstance(reply := await patience.receive(memory), FindPart):
                    process.send(Part(parts.get(reply.key, b"")))
                return reply
        except GuestLost:
            return None

    def begin_run(
        self,
        source: bytes,
        inputs: dict[str, bytes],
        call: tuple[str, Raw] | None,
        names: Interface,
        marker: bytes,
    ) -> RunCode:
        """Log the start of a run, and return the request for it."""
        held = self.saved.inputs.take_due()
        request = run_message(source, held | inputs, self.log.runs + 1)
        request.max_concurrent_calls = self.limits.max_concurrent_calls
        request.reseed, self._needs_seeds = self._needs_seeds, False
        request.marker = self.marker = marker
        if call:
            request.function, request.arguments = call
        self.log.begin_run(request, names, inputs, held)
        return request

    def send(self, interface: Interface, request: Message) -> None:
        """Send a request to the guest that is ready, after any change to the host's names."""
        assert self._process
        if interface == self._declared:
            self._process.send(request)
        else:
            self._declared = interface
            self._process.send(Open(interface), request)

    def restock_spares(self) -> None:
        """Call this after a guest's first reply, so that forking does not compete with its run."""
        if self._needs_spares:
            self._needs_spares = False
            servers.get().restock(self._config, self._allowance)

    def mark_running(self, memory: MemoryAccount) -> None:
        """Note that a snippet begins or resumes. `memory` is to count what it leaves."""
        assert self._process
        self._memory, self._process.on_readings = memory, self.log.read
        self.files.may_have_changed = self._config.folder

    def suspend(self, progress: RunProgress) -> None:
        self._state, progress.suspended_at = progress, time.monotonic()

    def take_suspended(self) -> RunProgress | None:
        """Return the run that the process is suspended in, if it can resume there."""
        if (
            isinstance(progress := self._state, RunProgress)
            and self._process
            and self._process.is_idle
        ):
            self._state = _Phase.READY
            return progress
        return None

    def save_after(self, done: Done, outcome: Outcome) -> list[str]:
        """Keep the snapshot of a run that has ended, or ask for it. Return what the run set."""
        saved = done.saved
        if saved and saved.parts:
            raise violation("a malformed snapshot")
        self._assigned, self._outcome = done.assigned[: bounds.NAMES], outcome
        if saved and not (saved.snapshot is None and self.saved.is_refused):
            self.saved.update(saved, {}, self._memory)
            self._log_end_of_run()
        else:
            self.ask_for_snapshot()
        return self._assigned

    def ask_for_snapshot(self) -> None:
        assert self._process
        self._state = arriving = self.saved.expect_next(self._memory)
        self._process.send(arriving.request)

    async def collect_snapshot(self) -> None:
        """Receive the last run's snapshot. If this is cancelled, the next call takes it up."""
        if not (self._process and isinstance(arriving := self._state, ArrivingSnapshot)):
            return
        patience = Patience(self._process)
        try:
            while not arriving.is_complete:
                arriving.add(await patience.receive(MemoryAccount()))
        except GuestLost:
            raise GuestLost(_NOT_SAVED) from None
        assert arriving.saved
        self._state = _Phase.READY
        self.saved.update(arriving.saved, arriving.parts, self._memory)
        self._log_end_of_run()

    async def collect_snapshot_or_lose_all(self) -> None:
        """Do the same where there is no result that could say that the variables are older."""
        try:
            await self.collect_snapshot()
        except GuestLost:
            self._state = _Phase.READY
            self.saved.refuse(self._assigned)
            await self.discard()

    async def collect_files_for_later(self) -> None:
        if self.files.may_have_changed:
            await self.files.collect_for_later(self._memory_for_files)
        self._log_end_of_run(has_files=True)

    async def settle(self) -> None:
        """Bring the host's variables, files and log up to date with an idle guest."""
        await self.collect_snapshot_or_lose_all()
        if not self.is_mid_run:
            await self.collect_files_for_later()

    async def report(self, result: Result) -> Result:
        """Add to a result the files that have changed, and what has been lost since the last."""
        if self._config.folder:
            try:
                result = _with_files(result, await self.files.collect(self._memory_for_files))
            finally:
                self._log_end_of_run(has_files=True)
        if not (self._is_replaced or self.saved.lost):
            return result
        self._is_replaced = False
        lost, reset = self.saved.take_losses()
        return replace(result, lost=lost, reset=reset, replaced=True)

    def _log_end_of_run(self, *, has_files: bool = False) -> None:
        """Log that a run has ended, once the host has both its snapshot and its files."""
        if self._outcome and not self.is_saving and (has_files or not self.files.may_have_changed):
            outcome, self._outcome = self._outcome, None
            self.log.end_run(outcome)

    async def discard(self) -> str:
        """Kill the process with any run that it is in, and return what it had printed."""
        self._log_end_of_run(has_files=True)
        self._outcome = None
        if self.log.unfinished:
            self.log.end_run("killed")
            self.saved.inputs.send_again()
            self._is_replaced = True
        return await self.end_process()

    async def discard_after_interruption(self) -> None:
        # If the last run's snapshot has yet to arrive, nothing new was sent. Keep the guest in that
        # case, because the snapshot is still valid.
        if not self.is_saving:
            await self.discard()

    async def end_process(self) -> str:
        """Kill the process, and return what it had printed. Its run can still be resumed."""
        self._is_replaced |= self._holds_variables and self.log.runs > 0
        process = self._take_process()
        self.saved.lose_guest()
        if process is None:
            return ""
        await process.kill_and_wait()
        return process.output.take()

    def reset(self, keep_last_calls: bool = False) -> None:
        self.forget_variables((), keep_last_calls)
        self.files.clear()

    def forget_variables(self, but: Collection[str], keep_last_calls: bool) -> None:
        if process := self._take_process():
            process.close()
        self._log_end_of_run(has_files=True)
        last_snippet = self.log.previous_events() if keep_last_calls else []
        self.saved.keep_only(but)
        self.log.release()
        self.log, self._outcome = SessionLog(self._config), None
        self._is_replaced = bool(self.saved.inputs.reset)
        if last_snippet:
            self.log.begin_with(last_snippet)

    def _take_process(self) -> GuestProcess | None:
        if isinstance(self._state, RunProgress):
            self._state.release()
        process, self._process, self._state = self._process, None, _Phase.ABSENT
        return process


def _with_files(result: Result, collected: Collected) -> Result:
    result, error = replace(result, files=collected.files, removed=collected.removed), result.error
    if error and any(words in error.message for words in _DISK_IS_FULL):
        error = replace(error, message=f"{error.message}. {bounds.RAISE_THE_DISK_LIMIT}.")
    if error and collected.problem:
        error = replace(error, message=f"{error.message}\nAlso, {collected.problem}")
    elif collected.problem:
        return replace(result, value=None, error=SnippetError("runtime", collected.problem))
    return replace(result, error=error)
