"""A session's guest, and the state from which another can be made: variables, files and log."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import anyio
from msgspec import Raw

from sandbox._host.dumps import State
from sandbox._host.errors import SandboxError
from sandbox._host.fork_server import Allowance
from sandbox._host.fork_servers import servers
from sandbox._host.frames import GuestLost
from sandbox._host.guest_config import with_folder
from sandbox._host.host_code import HostCode, wait_for_setup
from sandbox._host.inbox import Dropped, Received
from sandbox._host.limits import Limits
from sandbox._host.log.entries import Holding, Log, Outcome
from sandbox._host.log.session_log import SessionLog
from sandbox._host.memory import MemoryAccount
from sandbox._host.process import GuestProcess
from sandbox._host.progress import Progress
from sandbox._host.request import run_message
from sandbox._host.result import Result
from sandbox._host.session_files import SessionFiles
from sandbox._host.session_lock import SessionLock
from sandbox._host.snapshots import MAX_NAMES, SavedVariables, opening
from sandbox._host.variables import Variables
from sandbox._wire.bounds import TAPE_SIZE
from sandbox._wire.messages import (
    CheckState,
    Done,
    GuestConfig,
    Interface,
    Message,
    Open,
    Restored,
    Run,
    Save,
    Saved,
    StateChecked,
)

# Saving and restoring variables is not the snippet's work, so it does not count towards the run's
# timeout. It has this limit instead.
_SECONDS_TO_SAVE_OR_RESTORE = 10


class SessionGuest:
    """A session's current process, and all that it takes to replace it. Hold `lock` to use it."""

    def __init__(
        self, config: GuestConfig, limits: Limits, host_code: HostCode | None, state: State
    ) -> None:
        self.config = config if state.files is None else with_folder(config)
        self.limits = limits
        self.host_code = host_code
        self.lock = SessionLock()
        self.files = SessionFiles(limits.disk)
        if state.files is not None:
            self.files.add(state.files)
        self.process: GuestProcess | None = None
        self.suspended: Progress | None = None
        """The run that the current process is blocked in."""
        self.replaying: anyio.CancelScope | None = None
        self.closed = False
        self.memory = MemoryAccount()
        """The account that the last run was given."""
        self._allowance = Allowance(limits.memory or 0)
        """What the current process was started with."""
        self._declared: Interface | None = None
        """The names that the current process has been told to define. It is `None` in a new one."""
        self._needs_spares = self._needs_seeds = self._is_collecting = False
        self._setup_readings = b""
        self.is_base_whole = True
        """Whether the log's base is known to hold all that the guest had then."""
        self._is_pristine = False
        """Whether the guest is known to hold nothing but the snapshot."""
        self._assigned: list[str] = []
        """The variables that the last run set."""
        self._take_state(state.variables, state.log)

    def _take_state(self, variables: Variables | None, log: Log | None) -> None:
        self.saved = SavedVariables(variables)
        self.log = SessionLog(self.config, partial(_held, self.saved, self.files))
        self.snapshot_due = False
        """Whether the guest has yet to send the snapshot of its last run."""
        self._ending: tuple[Outcome, float] | None = None
        """How a run ended, until the host has its variables and files, and logs that it has."""
        self._runs = 0
        if log and (outline := self.log.adopt(log)) and outline.runs:
            self._runs = outline.runs[-1].began.number
            if not self.log.problem:
                sent = outline.unfinished.inputs if outline.unfinished else ()
                self.saved.resume_inputs(outline.due_inputs, sent)
        self.report_losses()

    @property
    def is_opened(self) -> bool:
        """Whether the current process has been given the session's state."""
        return self._declared is not None

    @property
    def is_mid_run(self) -> bool:
        return self.log.unfinished is not None and self._ending is None

    @property
    def can_replay_everything(self) -> bool:
        log = self.log
        return self.is_base_whole and not log.problem and log.missing.isdisjoint(self.saved.unsaved)

    @property
    def log_view(self) -> Log | None:
        if self._is_collecting:
            self.log.keep_replaced()
        return self.log.view

    def check_open(self) -> None:
        if self.closed:
            raise SandboxError("this sandbox is closed: make a new one")

    def add_files(self, files: Mapping[str, bytes]) -> None:
        config = with_folder(self.config)
        self.log.files_changed(self.files.add(files), [], in_place=False)
        self.config = config

    def add_inputs(self, packed: Mapping[str, bytes]) -> None:
        self.saved.add_inputs(packed)
        self.log.inputs_added(packed)

    async def start(self) -> GuestProcess:
        self.check_open()
        if self.config.folder:
            await self.prepare_folder()
        if self.process is None:
            self.process = await GuestProcess.start(self.config, self._allowance)
            # A guest with a folder cannot be forked before its folder is known.
            self._needs_spares, self._needs_seeds = not self.config.folder, True
            self.lock.watch(self.process.connection)
        return self.process

    async def prepare_folder(self) -> None:
        self.check_open()
        folder = await self.files.prepare()
        if folder != self._allowance.folder:
            await self.end_process()
            self._allowance = Allowance(self._allowance.memory, self.limits.disk or 0, folder)

    async def set_up(self, process: GuestProcess, interface: Interface, readings: bytes) -> None:
        """Have a new guest run the setup. It plays `readings` before it takes any new ones."""
        self._declared, self._setup_readings = interface, readings
        if not self.host_code:
            process.send(Open(interface, b""))
            return
        taken = bytearray(readings)
        process.on_readings = lambda data: taken.extend((data or b"")[: TAPE_SIZE - len(taken)])
        process.send(Open(interface, b"", {}, *self.host_code, tape=readings))
        try:
            await wait_for_setup(process, self.limits.timeout)
        except SandboxError:
            self.check_open()
            raise
        self._setup_readings = bytes(taken)

    async def restore(self, interface: Interface) -> None:
        """Have a new guest run the setup, and then take the variables from the snapshot."""
        process, saved = await self.start(), self.saved
        await self.set_up(process, interface, b"")
        self._is_pristine = True
        if saved.snapshot:
            process.send(opening(interface, saved.snapshot, saved.parts))
            if not isinstance(await self.receive_or_none(process), Restored):
                saved.lose_snapshot()
                raise GuestLost("the variables could not be restored, and are all lost")

    def begin_run(
        self,
        source: bytes,
        inputs: dict[str, bytes],
        call: tuple[str, Raw] | None,
        names: Interface,
    ) -> Run:
        """Log the start of a run, and return the request for it."""
        if self.log.problem:
            self._begin_log()
        self._runs, self._is_pristine = self._runs + 1, False
        held = self.saved.inputs.take_due()
        request = run_message(source, held | inputs, self._runs)
        request.max_concurrent_calls = self.limits.max_concurrent_calls
        request.reseed, self._needs_seeds = self._needs_seeds, False
        request.has_lost_snapshot = self.saved.is_refused
        if call:
            request.function, request.arguments = call
        self.log.begin_run(request, names, inputs, held)
        return request

    def _begin_log(self) -> None:
        saved, packed = self.saved, self.saved.inputs.packed
        base: dict[Holding, Mapping[str, bytes]] = {
            "snapshot": {"": saved.snapshot} if saved.snapshot else {},
            "part": saved.parts,
            "input": {name: packed[name] for name in saved.unsaved if name in packed},
            "file": self.files.as_bytes(),
        }
        self.log.begin(base, saved.absent, self._setup_readings)
        self.is_base_whole = self._is_pristine
        self._needs_seeds = True  # a log has to hold the seeds that its runs depend on

    def send(self, interface: Interface, request: Message) -> None:
        """Send a request to the guest that is ready, after any change to the host's names."""
        assert self.process
        if interface == self._declared:
            self.process.send(request)
        else:
            self._declared = interface
            self.process.send(Open(interface, b""), request)

    def restock_spares(self) -> None:
        """Call this after a guest's first reply, so that forking does not compete with its run."""
        if self._needs_spares:
            self._needs_spares = False
            servers.get().restock(self.config, self._allowance)

    def save_after(self, done: Done, ending: tuple[Outcome, float], room: int) -> list[str]:
        """Keep the snapshot of a run that has ended, or ask for it. Return what the run set."""
        assert self.process
        self.snapshot_due, self._assigned, self._ending = True, done.assigned[:MAX_NAMES], ending
        if done.saved:
            self._store_snapshot(done.saved)
        else:
            self.process.send(Save(room_for_dataframes=room))
        return self._assigned

    async def collect_snapshot(self) -> None:
        if self.process and self.snapshot_due:
            saved = await self.receive_or_none(self.process)
            if not isinstance(saved, Saved | Dropped):
                raise GuestLost(
                    "the sandbox's process died, or the host forked, before the previous run's "
                    "variables were saved, so they are as that run found them; this snippet was "
                    "not run"
                )
            self._store_snapshot(saved)

    async def collect_files(self, result: Result) -> Result:
        with self._collecting():
            return await self.files.collect(result, self.memory)

    async def collect_files_for_later(self) -> None:
        with self._collecting():
            await self.files.collect_for_later(self.memory)

    @contextmanager
    def _collecting(self) -> Iterator[None]:
        self._is_collecting = True
        try:
            yield
        finally:
            self._is_collecting = False
            self.log.keep_replaced()
            self.log_end_of_run()

    def log_end_of_run(self) -> None:
        """Log that a run has ended, unless the host is still waiting for its snapshot."""
        if self._ending and not self.snapshot_due:
            (outcome, cpu_time), self._ending = self._ending, None
            self.log.end_run(outcome, cpu_time, self._assigned)
            if self.saved.is_refused:
                self.log.drop_history("the host had no memory for its variables")

    async def has_only_its_snapshot(self) -> bool:
        """Say whether the snapshot holds all that the idle guest does. If not, the log notes it."""
        if self._is_pristine:
            return True
        if self.saved.unsaved or self.saved.is_refused or self.log.has_hidden_state:
            return False
        assert self.process
        self.process.send(CheckState())
        if await self.receive_or_none(self.process) == StateChecked(pristine=True):
            self._is_pristine = True
            return True
        self.log.found_hidden_state()
        return False

    def report_losses(self) -> None:
        """With the guest gone, count as lost whatever a replay is already known not to make."""
        if self.log.problem:
            self.saved.lose_guest()
        else:
            self.saved.lose(self.log.missing)

    async def discard(self) -> str:
        """Kill the process with any run that it is in, and return what it had printed."""
        self.log_end_of_run()
        self._ending, self.snapshot_due = None, False
        if self.log.unfinished:
            self.log.end_run("killed")
            self.saved.inputs.send_again()
        self.report_losses()
        return await self.end_process()

    async def end_process(self) -> str:
        """Kill the process, and return what it had printed. Its run can still be continued."""
        process, self.process, self._declared = self.process, None, None
        self._is_pristine = False
        self._release_suspended()
        if process is None:
            return ""
        await process.kill_and_wait()
        return process.take_output()

    async def discard_after_interruption(self) -> None:
        # If the last run's snapshot has yet to arrive, nothing new was sent. Keep the guest in that
        # case, because the snapshot is still valid.
        if not self.snapshot_due:
            await self.discard()

    def reset(self, keep_last_calls: bool = False) -> None:
        self.snapshot_due = False
        self.log_end_of_run()
        last_snippet = self.log.previous_events() if keep_last_calls else []
        if self.process:
            self.process.close()
        self.process = self._declared = None
        self._release_suspended()
        self.saved.release()
        self.log.release()
        self.files.clear()
        self._take_state(None, None)
        self.log.begin_with_calls(last_snippet)

    def _release_suspended(self) -> None:
        if self.suspended:
            self.suspended.release()
            self.suspended = None

    def _store_snapshot(self, saved: Saved | Dropped) -> None:
        self.saved.update(saved, self._assigned, self.memory)
        self.snapshot_due = False
        self.log.keep_replaced()
        if not self.files.may_have_changed:
            self.log_end_of_run()

    async def receive_or_none(self, process: GuestProcess) -> Received | None:
        try:
            with (
                anyio.fail_after(_SECONDS_TO_SAVE_OR_RESTORE),
                MemoryAccount(self.memory) as memory,
            ):
                return await process.receive(memory)
        except (TimeoutError, GuestLost):
            return None


def _held(saved: SavedVariables, files: SessionFiles, kind: Holding, name: str) -> bytes | None:
    if kind == "file":
        return files.get(name)
    if kind == "snapshot":
        return saved.snapshot
    return (saved.inputs.packed if kind == "input" else saved.parts).get(name)
