"""Keeps a guest ready for a session's next run, with the host's code and the variables in it."""

from contextlib import suppress

import anyio

from sandbox._host.errors import SandboxError
from sandbox._host.fork_server import Allowance
from sandbox._host.fork_servers import servers
from sandbox._host.frames import GuestLost
from sandbox._host.host_code import HostCode, wait_for_setup
from sandbox._host.inbox import Dropped, Received
from sandbox._host.limits import Limits
from sandbox._host.memory import MemoryAccount
from sandbox._host.process import GuestProcess
from sandbox._host.session_files import SessionFiles
from sandbox._host.session_lock import SessionLock
from sandbox._host.snapshots import MAX_NAMES, SavedVariables
from sandbox._host.variables import Variables
from sandbox._wire.messages import (
    CheckState,
    Done,
    GuestConfig,
    Interface,
    Message,
    Open,
    Restored,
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
        self,
        config: GuestConfig,
        limits: Limits,
        host_code: HostCode | None,
        variables: Variables | None,
    ) -> None:
        self.config = config
        self.limits = limits
        self.host_code = host_code
        self.lock = SessionLock()
        self.files = SessionFiles(limits.disk)
        self.saved = SavedVariables(variables)
        self.process: GuestProcess | None = None
        self.snapshot_due = False
        """Whether the guest has yet to send the snapshot of its last run."""
        self.closed = False
        self._allowance = Allowance(limits.memory or 0)
        """What the current process was started with."""
        self._declared: Interface | None = None
        """The names that the current process has been told to define. It is `None` in a new one."""
        self._needs_spares = False
        self._memory = MemoryAccount()
        """The account that the last run was given."""
        self._assigned: list[str] = []
        """The variables that the last run set."""

    def check_open(self) -> None:
        if self.closed:
            raise SandboxError("this sandbox is closed: make a new one")

    async def start(self) -> GuestProcess:
        self.check_open()
        if self.config.folder:
            await self._prepare_folder()
        if self.process is None:
            self.process = await GuestProcess.start(self.config, self._allowance)
            # A guest with a folder cannot be forked before its folder is known.
            self._declared, self._needs_spares = None, not self.config.folder
            self.lock.watch(self.process.connection)
        return self.process

    async def make_ready(self, interface: Interface) -> GuestProcess:
        """Make sure that a live guest holds the variables, and that the host has their snapshot."""
        await self.collect_snapshot()
        if self.process and not self.process.is_idle:
            await self.discard()
        process = await self.start()
        if self._declared is None and (self.host_code or self.saved.snapshot):
            await self._open(process, interface)
        self.check_open()
        return process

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

    def save_after(self, done: Done, memory: MemoryAccount, room_for_dataframes: int) -> list[str]:
        """Keep the snapshot of a run that has ended, or ask for it. Return what the run set."""
        assert self.process
        self.snapshot_due, self._assigned, self._memory = True, done.assigned[:MAX_NAMES], memory
        if done.saved:
            self._store_snapshot(done.saved)
        else:
            self.process.send(Save(room_for_dataframes))
        return self._assigned

    async def collect_snapshot(self) -> None:
        if self.process and self.snapshot_due:
            saved = await self._receive_or_none(self.process)
            if not isinstance(saved, Saved | Dropped):
                raise GuestLost(
                    "the sandbox's process died, or the host forked, before the previous run's "
                    "variables were saved, so they are as that run found them; this snippet was "
                    "not run"
                )
            self._store_snapshot(saved)

    async def park(self) -> None:
        with suppress(GuestLost):  # the next run will notice the lost guest
            await self.collect_snapshot()
            is_saved = not (self.saved.unsaved or self.saved.is_refused)
            if (process := self.process) and process.is_idle and is_saved:
                process.send(CheckState())
                if await self._receive_or_none(process) == StateChecked(pristine=True):
                    self.process = None
                    process.close()

    async def discard(self) -> str:
        """Kill the process, and return what it had printed."""
        process, self.process, self.snapshot_due = self.process, None, False
        self.saved.lose_guest()
        if process is None:
            return ""
        await process.kill_and_wait()
        return process.take_output()

    async def discard_after_interruption(self) -> None:
        # If the last run's snapshot has yet to arrive, nothing new was sent. Keep the guest in that
        # case, because the snapshot is still valid.
        if not self.snapshot_due:
            await self.discard()

    def reset(self) -> None:
        if self.process:
            self.process.close()
        self.saved.release()
        self.process, self.saved, self.snapshot_due = None, SavedVariables(), False
        self.files.clear()

    async def _prepare_folder(self) -> None:
        folder = await self.files.prepare()
        if folder != self._allowance.folder:
            await self.discard()
            self._allowance = Allowance(self._allowance.memory, self.limits.disk or 0, folder)

    async def _open(self, process: GuestProcess, interface: Interface) -> None:
        """Have a new guest run the setup, and then restore the variables."""
        self._declared = interface
        if self.host_code:
            process.send(Open(interface, b"", {}, *self.host_code))
            try:
                await wait_for_setup(process, self.limits.timeout)
            except SandboxError:
                self.check_open()
                raise
        if self.saved.snapshot:
            process.send(self.saved.opening(interface))
            if not isinstance(await self._receive_or_none(process), Restored):
                self.saved.lose_snapshot()
                raise GuestLost("the variables could not be restored, and are all lost")

    def _store_snapshot(self, saved: Saved | Dropped) -> None:
        self.saved.update(saved, self._assigned, self._memory)
        self.snapshot_due = False

    async def _receive_or_none(self, process: GuestProcess) -> Received | None:
        try:
            with (
                anyio.fail_after(_SECONDS_TO_SAVE_OR_RESTORE),
                MemoryAccount(self._memory) as memory,
            ):
                return await process.receive(memory)
        except (TimeoutError, GuestLost):
            return None
