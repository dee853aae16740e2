"""Resumes an unfinished run: in its own guest, or by a replay on the snapshot from before it.

If neither can be done, the host can still make the run's open calls, whose arguments are logged.
"""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import islice

from sandbox._host.base.memory import MemoryAccount, MemoryRefused
from sandbox._host.base.slices import in_slices
from sandbox._host.functions.calls import CallHandler
from sandbox._host.session.call_server import CallServer
from sandbox._host.session.guest import SessionGuest
from sandbox._host.session.progress import OpenCall, RunProgress
from sandbox._host.session.replay import (
    CANNOT_CONTINUE,
    RunReplay,
    checked_files,
    limit_time,
    replaying,
)
from sandbox._host.state import log_entries as log
from sandbox._host.state.log_entries import DAMAGED, Called, Unreplayable
from sandbox._host.state.logged_calls import LoggedCalls, LoggedRun, arguments_of
from sandbox._host.values.result import SnippetError, Suspended
from sandbox._wire import bounds
from sandbox._wire.messages import BUILT_IN_CALLS, Interface
from sandbox._wire.text import cut

_CALLS_NAMED = 20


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


def _as_found(now: Mapping[str, bytes], replaced: Mapping[str, bytes | None]) -> dict[str, bytes]:
    return {name: data for name, data in {**now, **replaced}.items() if data is not None}


async def give_up_run(
    guest: SessionGuest, problem: str, handler: CallHandler | None, memory: MemoryAccount
) -> SnippetError:
    """End the unfinished run, and say what has become of its calls.

    If there is a handler, it is given the open calls first. That may raise `Suspended`.
    """
    reason, were_open, is_late = cut(problem, 500), await _open_calls(guest), False
    if handler:
        if not guest.log.keeps_calls:
            reason += ", and the calls that had ended by then were not kept"
        await guest.end_process()
        guest.log.keep_calls_from_now_on(reason)
        is_late = not await _make(guest, were_open.values(), handler, memory)
    still_open, text = await _open_calls(guest), CANNOT_CONTINUE + reason
    if answered := {n: call for n, call in were_open.items() if n not in still_open}:
        text += (
            f". These calls were carried out without it: {_names(answered)}. "
            "last_calls() has the result or the error of each"
        )
    if is_late:
        text += ". Its time ran out while its open calls were being made"
    if still_open:
        text += f". These calls had begun and not ended: {_names(still_open)}"
    await guest.discard()
    return SnippetError("timeout" if is_late else "crashed", text)


async def _open_calls(guest: SessionGuest) -> dict[int, Called]:
    try:
        calls = await in_slices(LoggedCalls, guest.log.run_entries())
    except Unreplayable:
        return {}
    return {n: call for n, call in calls.open.items() if call.name not in BUILT_IN_CALLS}


async def _make(
    guest: SessionGuest, calls: Collection[Called], handler: CallHandler, memory: MemoryAccount
) -> bool:
    """Give each call to the handler, and log its answer. Say whether that was done in time."""
    progress, is_done = RunProgress(handler.interface, len(calls)), False
    try:
        with guest.until_deadline(guest.timeout):
            for ticket, logged in enumerate(calls, 1):
                with MemoryAccount(memory) as own, suppress(Unreplayable, MemoryRefused):
                    given = await arguments_of(logged.arguments, own, guest.config.dataframes)
                    held = own.move_to(MemoryAccount(memory))
                    call = OpenCall(logged.number, ticket, held, logged.name, *given, again=True)
                    progress.open[call.number] = call
            await CallServer(guest, handler, progress, memory).make_without_a_guest()
            is_done = True
    except BaseException:
        await guest.discard()
        raise
    finally:
        progress.release()
        if not is_done:
            handler.on_kill()
    if is_done and progress.open:
        raise Suspended(list(progress.open), "", [])
    guest.check_open()
    return is_done


def _names(calls: Mapping[int, Called]) -> str:
    first = islice(calls.values(), _CALLS_NAMED)
    names = ", ".join(f"{cut(call.name, 100)} (call {call.number})" for call in first)
    return f"{names}, and {more:,} more" if (more := len(calls) - _CALLS_NAMED) > 0 else names
