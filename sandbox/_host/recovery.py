"""Decides how a new guest gets a session's state: by a replay of the log, or from the snapshot."""

import re
from contextlib import suppress
from itertools import islice

from sandbox._host.frames import GuestLost
from sandbox._host.log.entries import Unreplayable
from sandbox._host.log.replay import UNFINISHED_RUN_CPU_TIME, replay
from sandbox._host.log.values import calls_in
from sandbox._host.memory import MemoryAccount
from sandbox._host.process import GuestProcess
from sandbox._host.progress import Progress
from sandbox._host.result import SnippetError
from sandbox._host.session_guest import SessionGuest
from sandbox._host.slices import in_slices
from sandbox._wire.bounds import MB
from sandbox._wire.messages import Interface
from sandbox._wire.text import cut

# Past either of these, a log is begun anew at the first moment when that loses nothing.
_LONG_LOG_SIZE = MB
_LONG_LOG_CPU_TIME = 1
_CALLS_NAMED = 20


async def make_ready(
    guest: SessionGuest, interface: Interface, memory: MemoryAccount | None = None
) -> GuestProcess:
    """Make sure that a live guest holds the variables, and that the host has their snapshot."""
    if guest.log.unfinished:
        await guest.collect_snapshot()
        guest.log_end_of_run()
        if guest.log.unfinished:
            await abandon_run(guest)
    if guest.process and not guest.process.is_idle:
        await guest.discard()
    if guest.config.folder and guest.is_opened:
        await guest.prepare_folder()
    if memory:
        guest.log.count_in(memory)
    if not (guest.process and guest.is_opened):
        await _recover(guest, interface, memory or guest.memory)
    log = guest.log
    if log.problem or log.cpu_time > _LONG_LOG_CPU_TIME or log.history_size > _LONG_LOG_SIZE:
        await _shorten_log(guest)
    guest.check_open()
    assert guest.process
    return guest.process


async def _shorten_log(guest: SessionGuest) -> None:
    """Have the next run begin the log anew, if it is in the way or the snapshot is as good."""
    log = guest.log
    if log.problem:
        await guest.has_only_its_snapshot()  # the new log needs to know what its base lacks
        return
    # A new log soon holds a copy of the snapshot, so it would be no shorter than that.
    is_worth_it = log.cpu_time > _LONG_LOG_CPU_TIME or (
        log.history_size > _LONG_LOG_SIZE + 2 * guest.saved.size
    )
    if log.is_crowding or (is_worth_it and await guest.has_only_its_snapshot()):
        log.drop_history("its log was begun anew")


async def abandon_run(guest: SessionGuest) -> None:
    """End the unfinished run as if it had been killed."""
    await guest.discard()
    if guest.files.may_have_changed:
        await guest.collect_files_for_later()


async def resume_run(
    guest: SessionGuest, interface: Interface, memory: MemoryAccount
) -> Progress | SnippetError:
    """Get a guest to the point at which the unfinished run stopped, or else abandon that run."""
    guest.check_open()
    log = guest.log
    if not guest.is_mid_run:
        reason = log.problem or "no snippet is unfinished"
        return SnippetError("crashed", f"the snippet cannot be continued: {reason}")
    called, open_calls = set[str](), dict[int, str]()
    try:
        called, open_calls = await in_slices(calls_in, log.run_events())
        _check_functions(guest, interface, called)
        log.open_calls = dict(open_calls)
        log.count_in(memory)
        if (progress := guest.suspended) and guest.process and guest.process.is_idle:
            guest.suspended = None
            return progress
        if problem := log.run_problem or log.problem:
            raise Unreplayable(problem)
        if guest.is_opened:
            await guest.end_process()
        progress = await replay(guest, memory)
    except Unreplayable as problem:
        await abandon_run(guest)
        return SnippetError("crashed", _cannot_continue(problem, open_calls))
    assert progress
    guest.saved.lose(log.missing)
    return progress


async def park(guest: SessionGuest) -> None:
    """End the guest, if the snapshot or the log can bring back all that it holds."""
    with suppress(GuestLost):  # the next run will notice the lost guest
        await guest.collect_snapshot()
        guest.log_end_of_run()
        log, suspended = guest.log, guest.suspended
        if not (guest.process and guest.process.is_idle):
            return
        if suspended:
            is_quick = suspended.cpu_time < UNFINISHED_RUN_CPU_TIME / 3
            can_go = is_quick and not log.run_problem and guest.can_replay_everything
        elif not guest.is_opened:
            can_go = True
        else:
            can_go = await guest.has_only_its_snapshot() or guest.can_replay_everything
        if can_go:
            await guest.end_process()


async def settle(guest: SessionGuest) -> None:
    """Bring the host's variables, files and log up to date with an idle guest."""
    guest.check_open()
    try:
        await guest.collect_snapshot()
    except GuestLost:
        await guest.discard()
    if guest.is_mid_run:
        return
    if guest.files.may_have_changed:
        await guest.collect_files_for_later()
    if guest.process and guest.is_opened and guest.process.is_idle:
        await guest.has_only_its_snapshot()


async def _recover(guest: SessionGuest, interface: Interface, memory: MemoryAccount) -> None:
    log, saved = guest.log, guest.saved
    guest.check_open()
    if guest.files.may_have_changed:  # a run was cancelled
        await guest.collect_files_for_later()
    guest.report_losses()
    if not log.problem and (saved.unsaved or log.has_hidden_state):
        try:
            await replay(guest, memory)
        except Unreplayable as problem:
            log.drop_history(str(problem))
        else:
            guest.is_base_whole = True  # whatever the base lacked is gone by now
            return
    log.drop_history("its guest was restored from the snapshot")
    saved.lose_guest()
    await guest.restore(interface)


def _check_functions(guest: SessionGuest, interface: Interface, called: set[str]) -> None:
    """Refuse to go on if a function is gone that the snippet has called, or that it names."""
    assert guest.log.unfinished
    if gone := guest.log.interface.functions.keys() - interface.functions.keys():
        words = set(re.findall(r"\w+", guest.log.unfinished.code.decode(errors="replace")))
        for name in sorted(gone):
            if name in called or words.issuperset(name.split(".")):
                raise Unreplayable(f"the function {cut(name, 100)} is no longer provided")


def _cannot_continue(problem: Unreplayable, open_calls: dict[int, str]) -> str:
    text = f"the snippet cannot be continued, because {cut(str(problem), 500)}"
    if not open_calls:
        return text
    first = islice(open_calls.items(), _CALLS_NAMED)
    names = ", ".join(f"{cut(name, 100)} (call {number})" for number, name in first)
    if (more := len(open_calls) - _CALLS_NAMED) > 0:
        names += f", and {more:,} more"
    return f"{text}. These calls had begun and not ended: {names}"
