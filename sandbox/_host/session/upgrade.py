"""Replays the finished runs of a log in version 1, and saves what they made."""

from contextlib import suppress
from dataclasses import replace

import anyio

from sandbox._host.base.errors import GuestLost, SandboxError, SandboxUnavailable
from sandbox._host.base.memory import MemoryAccount
from sandbox._host.process.inbox import Dropped
from sandbox._host.session.guest import SessionGuest
from sandbox._host.session.replay import DIFFERENT, RunReplay, checked_files, limit_time, replaying
from sandbox._host.state import log_entries as log
from sandbox._host.state.format_2 import OldRun, Outline
from sandbox._host.state.log_entries import Unreplayable
from sandbox._host.state.logged_calls import outcome_of
from sandbox._host.state.snapshots import SessionState, Variables
from sandbox._wire.bounds import KB
from sandbox._wire.forking import Language
from sandbox._wire.messages import PREFIX, READ_VARIABLE, Compare, Compared, Done, Halt

_SPARE_CPU_TIME, _TIMES_THE_CPU_TIME = 1, 3
_ROOM_FOR_A_RESULT = 256 * KB
"""Nobody needs a replayed run's value, so a larger one is not decoded."""
_VERSION_1 = log.encode([1, 1])[1:]


class OldState:
    """A session holds on to this, and gives it to a store unchanged, until it first needs a guest.

    Attributes:
        variables: What a session can start from if there is no replay.
    """

    def __init__(self, language: Language, state: SessionState) -> None:
        self._old = old = state.variables or Variables(language, b"", [])
        self._outline: Outline | None = None
        self._problem = ""
        try:
            if state.log:
                entries = list(map(bytes, state.log.entries[: state.log.length]))
                self._outline = Outline(entries, old, state.files or {})
        except Unreplayable as problem:
            self._problem = str(problem)
        outline = self._outline
        self._problem = self._problem or (outline and outline.problem) or ""
        self._waiting = set[str]()
        """The inputs that no finished run had been given."""
        if outline and not self._problem:
            sent = outline.unfinished.held_inputs if outline.unfinished else ()
            self._waiting = old.inputs.keys() & outline.due_inputs.union(sent)
        # These formats also kept the inputs that the snapshot held.
        inputs = {name: data for name, data in old.inputs.items() if name in old.unsaved}
        unsaved = [name for name in old.unsaved if name not in self._waiting]
        self.variables = old._replace(unsaved=unsaved, inputs=inputs)

    @staticmethod
    def is_old(state: SessionState) -> bool:
        if state.log and state.log.entries:
            return bytes(state.log.entries[0][1:3]) == _VERSION_1
        snapshot = state.variables.snapshot if state.variables else b""
        return bool(snapshot) and not snapshot.startswith(PREFIX)

    def as_stored(self, now: Variables | None) -> Variables | None:
        """Return the variables as they came, with any inputs that the session has got since."""
        old, inputs = self._old, now.inputs if now else {}
        added = {name: data for name, data in inputs.items() if data is not old.inputs.get(name)}
        unsaved = sorted({*old.unsaved, *added})
        stored = old._replace(unsaved=unsaved, inputs={**old.inputs, **added})
        return stored if stored.snapshot or unsaved else None

    @property
    def holds_dataframes(self) -> bool:
        return any(key.startswith("d") for key in self._old.parts)

    @property
    def known_lost(self) -> set[str]:
        """The variables that no replay can bring back."""
        lost = set(self.variables.unsaved).difference(self.variables.inputs)
        return lost & self._outline.missing if self._outline and not self._problem else lost

    async def bring_over(self, guest: SessionGuest, memory: MemoryAccount) -> None:
        """Give a session that has no guest yet the variables and the log in today's form."""
        outline, files = self._outline, dict[str, bytes]()
        if outline and not self._problem:
            try:
                files = await self._replay_for(guest, outline, memory)
            except Unreplayable as problem:
                self._problem = str(problem)
        if guest.log.unfinished:
            self._prepare_to_resume(guest, files)
        guest.log.shorten()

    def _prepare_to_resume(self, guest: SessionGuest, files: dict[str, bytes]) -> None:
        """Log what the unfinished run began with, where the host has replaced that since."""
        outline = self._outline
        if self._problem or not (outline and outline.unfinished):
            return guest.log.invalidate(self._problem or log.DAMAGED)
        for name, data in outline.unfinished.held_inputs.items():
            if data != self._old.inputs.get(name):
                guest.log.note(log.Replaced("input", name, data))
                guest.saved.inputs.send_again()
        for name in {name for change in outline.last_changes for name in change.written}:
            guest.log.note(log.Replaced("file", name, files.get(name)))
        return None

    async def _replay_for(
        self, guest: SessionGuest, outline: Outline, memory: MemoryAccount
    ) -> dict[str, bytes]:
        """Replay in a guest of its own. Return the files as the replay left them."""
        snapshot = outline.snapshot.get("", b"")
        base = self._old._replace(snapshot=snapshot, unsaved=[], parts=outline.parts)
        files = await checked_files(guest, outline.files)
        state = SessionState(base._replace(inputs={}), files if guest.config.folder else None, None)
        other = SessionGuest(guest.config, guest.limits, guest.host_code, state)
        if guest.host_code:
            other.log.set_up = log.SetUp(guest.host_code.digest, outline.base.setup_readings)
        try:
            async with replaying(other, guest) as scope:
                await self._replay_in(other, outline, memory, scope)
            with suppress(GuestLost):
                other.ask_for_snapshot()
                await other.collect_snapshot()
                await other.files.collect(MemoryAccount())
                made, missing = other.saved, outline.missing.intersection(self._old.unsaved)
                guest.saved.upgrade(made, {*made.unsaved, *made.lost, *missing})
                guest.log.set_up = other.log.set_up
                return dict(other.files.as_bytes())
            raise Unreplayable("what its log made could not be saved")
        finally:
            other.reset()

    async def _replay_in(
        self, guest: SessionGuest, outline: Outline, memory: MemoryAccount, scope: anyio.CancelScope
    ) -> None:
        try:
            process = await guest.restore((outline.runs[0] if outline.runs else outline).interface)
        except SandboxUnavailable:
            raise
        except SandboxError:
            raise Unreplayable(f"{DIFFERENT} in the setup") from None
        limit_time(scope, process, _SPARE_CPU_TIME + _TIMES_THE_CPU_TIME * outline.cpu_time)
        inputs = outline.inputs  # these are given to the first run that is replayed
        for run in outline.runs:
            for change in run.changes_before:
                written = await checked_files(guest, change.written)
                removed = await checked_files(guest, dict.fromkeys(change.removed, b""))
                await guest.files.change_folder(written, removed, in_place=change.in_place)
            if run.is_completed:
                await _play(guest, replace(run, held_inputs=inputs | run.held_inputs), memory)
                inputs = {}
        process.meter.stop()
        # A snapshot that no run has changed since the base needs no comparing.
        if any(run.is_completed for run in outline.runs):
            request = Compare(self._old.snapshot, sorted({*self._old.unsaved, *outline.missing}))
            if await guest.ask_about_snapshot(request, self._old.parts) != Compared(same=True):
                raise Unreplayable("the replay of the snippets before it gave other variables")


async def _play(guest: SessionGuest, run: OldRun, memory: MemoryAccount) -> None:
    """Play a run that has ended, and check that it ends as it did."""
    process = guest.process
    assert run.ended and process
    (progress := await RunReplay(guest, run, memory).play(is_format_2=True)).release()
    room, is_halted = MemoryAccount(limit=_ROOM_FOR_A_RESULT), progress.ending is not None
    last = None if progress.wait or progress.blocking else await process.receive(room)
    if is_halted and not isinstance(last, Done | Dropped):
        process.send(Halt())
        last = await process.receive(room)
    process.output.take()
    if isinstance(last, Dropped) and last.kind is Done:
        return
    if not isinstance(last, Done):
        raise Unreplayable(DIFFERENT)
    # Copying a variable sets nothing, and a DataFrame that could not be copied then may be now.
    is_same = outcome_of(last, is_halted, progress.calls) == run.ended.outcome
    if not (is_same or run.began.function == READ_VARIABLE):
        raise Unreplayable(DIFFERENT)
