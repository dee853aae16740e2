"""Brings back what a lost guest held, by taking a new guest through the log."""

from functools import partial

import anyio

from sandbox._host.concurrency import run_in_thread
from sandbox._host.errors import SandboxError, SandboxUnavailable
from sandbox._host.frames import GuestLost
from sandbox._host.given_files import read_files
from sandbox._host.log.entries import DAMAGED, Unreplayable
from sandbox._host.log.outline import FolderChange, LoggedRun, Outline, References, contents
from sandbox._host.log.run_replay import DIFFERENT, RunReplay
from sandbox._host.memory import MemoryAccount, MemoryRefused
from sandbox._host.process import GuestProcess
from sandbox._host.progress import Progress
from sandbox._host.session_guest import SessionGuest
from sandbox._host.slices import in_slices
from sandbox._host.snapshots import opening
from sandbox._wire.messages import Compared, Interface, Restored

UNFINISHED_RUN_CPU_TIME = 30
"""The seconds that a replay may spend on a run that is to be continued."""
# The limit that counts is the one on CPU time, which a busy machine hardly changes. The one on
# wall-clock time stops a guest that waits for ever.
_SPARE_CPU_TIME, _TIMES_THE_CPU_TIME = 1, 3
_SPARE_SECONDS, _TIMES_THE_CPU_LIMIT = 10, 3
_TOO_SLOW = "its replay took too long"


async def replay(guest: SessionGuest, memory: MemoryAccount) -> Progress | None:
    """Replay the log in a new guest, and return the progress of its unfinished run if it has one.

    If anything goes wrong, the guest is ended and the folder goes back to the host's copy.

    Raises:
        Unreplayable: The replay has failed. It has had no effect.
    """
    try:
        with anyio.CancelScope() as guest.replaying:
            return await _Replay(guest, await in_slices(guest.log.outline), memory).run()
        guest.check_open()
        raise Unreplayable(_TOO_SLOW)
    except BaseException as error:
        is_slow = guest.process is not None and guest.process.meter.is_past_cpu_limit
        guest.files.start_over(None)
        await guest.end_process()
        if isinstance(error, GuestLost):
            raise Unreplayable(_TOO_SLOW if is_slow else DIFFERENT) from None
        if isinstance(error, MemoryRefused):
            raise Unreplayable("the host has no memory for its replay") from None
        raise
    finally:
        guest.replaying = None


class _Replay:
    def __init__(self, guest: SessionGuest, outline: Outline, memory: MemoryAccount) -> None:
        self._guest = guest
        self._outline = outline
        self._memory = memory
        self._base_inputs: dict[str, bytes] = {}
        """These are given to the first run that is replayed."""

    async def run(self) -> Progress | None:
        guest, outline = self._guest, self._outline
        if outline.problem:
            raise Unreplayable(outline.problem)
        process = await self._start_from_base()
        self._set_limits(process, _SPARE_CPU_TIME + _TIMES_THE_CPU_TIME * outline.cpu_time)
        for run in outline.runs:
            await self._change_folder(run.changes_before)
            if run.is_completed:
                await (await self._begin(process, run)).to_its_end()
        # A snapshot that no run has changed since the base needs no comparing.
        if any(run.is_completed for run in outline.runs):
            await self._compare(process)
        progress = None
        if unfinished := outline.unfinished:
            self._set_limits(process, UNFINISHED_RUN_CPU_TIME)
            progress = await (await self._begin(process, unfinished)).to_the_end_of_the_log()
            guest.files.write_later(name for each in outline.last_changes for name in each.written)
        elif guest.config.folder:
            await self._change_folder(outline.last_changes)
            written, removed = await guest.files.match_the_copy()
            guest.log.files_changed(written, removed, in_place=True)
        process.meter.stop()
        process.on_readings = None
        if progress:
            progress.cpu_time = process.meter.cpu_time
        return progress

    async def _start_from_base(self) -> GuestProcess:
        guest, outline = self._guest, self._outline
        files = await self._files(outline.files)
        if guest.config.folder:
            await guest.end_process()
            guest.files.start_over(files)
        process = await guest.start()
        interface = outline.runs[0].interface if outline.runs else Interface()
        try:
            await guest.set_up(process, interface, outline.base.setup_readings)
        except SandboxUnavailable:
            raise
        except SandboxError:
            guest.check_open()
            raise Unreplayable(f"{DIFFERENT} in the setup") from None
        process.on_readings = _refuse_readings
        self._base_inputs = await in_slices(contents, outline.inputs)
        if snapshot := (await in_slices(contents, outline.snapshot)).get(""):
            parts = await in_slices(contents, outline.parts)
            process.send(opening(interface, snapshot, parts))
            if not isinstance(await guest.receive_or_none(process), Restored):
                raise Unreplayable("the variables that its log begins with could not be restored")
        return process

    def _set_limits(self, process: GuestProcess, cpu_time: float) -> None:
        assert self._guest.replaying
        seconds = _SPARE_SECONDS + _TIMES_THE_CPU_LIMIT * cpu_time
        self._guest.replaying.deadline = anyio.current_time() + seconds
        process.meter.stop()
        process.meter.start(cpu_time)

    async def _begin(self, process: GuestProcess, run: LoggedRun) -> RunReplay:
        replay = RunReplay(process, run, self._memory, self._guest.config.dataframes)
        inputs, self._base_inputs = self._base_inputs, {}
        request = await in_slices(replay.read, self._outline, inputs)
        # An import that was refused has to be refused again, even if it is allowed by now.
        allowed = self._guest.config.imports
        if run.imports is not None and not set(run.imports).issuperset(allowed):
            request.imports = run.imports
        self._guest.send(run.interface, request)
        return replay

    async def _compare(self, process: GuestProcess) -> None:
        saved = self._guest.saved
        left_out = {*saved.unsaved, *saved.inputs.not_in_snapshot, *self._outline.missing}
        # Comparing is as slow as saving, which is not metered either.
        process.meter.stop()
        process.send(saved.comparison(left_out))
        if await self._guest.receive_or_none(process) != Compared(same=True):
            raise Unreplayable("the replay of the snippets before it gave other variables")

    async def _change_folder(self, changes: list[FolderChange]) -> None:
        for change in changes:
            written = await self._files(change.written)
            removed = await self._checked(dict.fromkeys(change.removed, b""), None)
            await self._guest.files.change_folder(written, removed, in_place=change.in_place)

    async def _files(self, references: References) -> dict[str, bytes]:
        return await self._checked(await in_slices(contents, references), self._guest.limits.disk)

    async def _checked(self, files: dict[str, bytes], limit: int | None) -> dict[str, bytes]:
        """Check that a log's files stay inside the folder, and fit in it."""
        if files and not self._guest.config.folder:
            raise Unreplayable("its log has files, and this sandbox has no folder")
        try:
            return await run_in_thread(partial(read_files, files, limit)) if files else {}
        except ValueError:
            raise Unreplayable(DAMAGED) from None


def _refuse_readings(_: bytes | None) -> None:
    raise Unreplayable(f"{DIFFERENT}: it read the clock or random bytes at other points")
