"""Resumes an unfinished run: in its own guest, or by a replay on the snapshot from before it."""

import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial

import anyio

from sandbox._host.base.concurrency import run_in_thread
from sandbox._host.base.errors import GuestLost
from sandbox._host.base.memory import MemoryAccount, MemoryRefused
from sandbox._host.base.slices import in_slices
from sandbox._host.files.given_files import read_files
from sandbox._host.process.guest_process import GuestProcess
from sandbox._host.session.guest import SessionGuest
from sandbox._host.session.progress import RunProgress
from sandbox._host.session.run_replay import DIFFERENT, RunReplay
from sandbox._host.state import log_entries as log
from sandbox._host.state.log_entries import DAMAGED, Unreplayable
from sandbox._host.state.logged_calls import LoggedCalls, LoggedRun
from sandbox._wire import bounds
from sandbox._wire.messages import Interface
from sandbox._wire.text import cut

# The limit that counts is the one on CPU time, which a busy machine hardly changes. The one on
# wall-clock time stops a guest that waits for ever.
_SPARE_SECONDS, _TIMES_THE_CPU_LIMIT = 10, 3
_TOO_SLOW = "its replay took too long"


async def resume_run(
    guest: SessionGuest, interface: Interface, memory: MemoryAccount
) -> RunProgress:
    """Get a guest to the point at which the unfinished run stopped, or raise `Unreplayable`."""
    calls = await in_slices(LoggedCalls, guest.log.run_entries())
    guest.log.set_open_calls(calls.open.values())
    _check_functions(guest, interface, {call.name for call in calls.made.values()})
    guest.log.count_in(memory)
    if progress := guest.take_suspended():
        return progress
    if guest.log.problem:
        raise Unreplayable(guest.log.problem)
    return await _replay(guest, memory)


def _check_functions(guest: SessionGuest, interface: Interface, called: set[str]) -> None:
    """Refuse to resume if a function is gone that the snippet has called, or that it names."""
    assert guest.log.unfinished
    if gone := guest.log.interface.functions.keys() - interface.functions.keys():
        words = set(re.findall(r"\w+", guest.log.unfinished.code.decode(errors="replace")))
        for name in sorted(gone):
            if name in called or words.issuperset(name.split(".")):
                raise Unreplayable(f"the function {cut(name, 100)} is no longer provided")


async def _replay(guest: SessionGuest, memory: MemoryAccount) -> RunProgress:
    """Bring a new guest to where the unfinished run had got, or raise `Unreplayable`."""
    session_log, saved = guest.log, guest.saved
    digest = guest.host_code.digest if guest.host_code else None
    if (session_log.set_up.digest if session_log.set_up else None) != digest:
        raise Unreplayable("its setup or its modules have changed since it began")
    first, *entries = session_log.run_entries()
    if not isinstance(began := log.decode(first), log.RunBegan):
        raise Unreplayable(DAMAGED)
    inputs = _as_found(saved.inputs.packed, session_log.replaced("input"))
    if any(len(inputs.get(name, b"")) != size for name, size in began.held_inputs.items()):
        raise Unreplayable("its log does not belong with these variables")
    held = {name: inputs[name] for name in began.held_inputs}
    run = LoggedRun(began, session_log.interface, session_log.imports, held, entries)
    await guest.end_process()
    async with replaying(guest, guest) as scope:
        files = guest.files.as_bytes()
        found = await checked_files(guest, _as_found(files, session_log.replaced("file")))
        guest.files.start_over(found)
        process = await guest.restore(run.interface)
        limit_time(scope, process, bounds.REPLAY_CPU_TIME)
        progress = await RunReplay(guest, run, memory).play({*saved.lost, *saved.inputs.reset})
        process.meter.stop()
        guest.files.write_later(name for name, data in files.items() if found.get(name) != data)
    return progress


@asynccontextmanager
async def replaying(guest: SessionGuest, owner: SessionGuest) -> AsyncIterator[anyio.CancelScope]:
    """If the block fails, end the guest and have the folder go back to the host's copy.

    Closing `owner`, for whom the replay is made, stops the block.
    """
    try:
        with owner.until_closed() as scope:
            yield scope
            return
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


def limit_time(scope: anyio.CancelScope, process: GuestProcess, cpu_time: float) -> None:
    scope.deadline = anyio.current_time() + _SPARE_SECONDS + _TIMES_THE_CPU_LIMIT * cpu_time
    process.meter.start(cpu_time)


async def checked_files(guest: SessionGuest, files: dict[str, bytes]) -> dict[str, bytes]:
    """Check that a log's files stay inside the folder, and fit in it."""
    if files and not guest.config.folder:
        raise Unreplayable("its log has files, and this sandbox has no folder")
    try:
        return await run_in_thread(partial(read_files, files, guest.limits.disk)) if files else {}
    except ValueError:
        raise Unreplayable(DAMAGED) from None


def _as_found(now: Mapping[str, bytes], replaced: Mapping[str, bytes | None]) -> dict[str, bytes]:
    return {name: data for name, data in {**now, **replaced}.items() if data is not None}
