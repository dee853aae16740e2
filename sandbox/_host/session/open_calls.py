"""Deals with the unanswered calls of a snippet that cannot be resumed.

The log holds their arguments, so the host can make them without the snippet.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import islice

from sandbox._host.base.memory import MemoryAccount, MemoryRefused
from sandbox._host.base.slices import in_slices
from sandbox._host.functions.calls import CallHandler
from sandbox._host.session.call_server import CallServer
from sandbox._host.session.guest import SessionGuest
from sandbox._host.session.progress import OpenCall, RunProgress
from sandbox._host.session.run_replay import CANNOT_CONTINUE
from sandbox._host.state.log_entries import Called, Unreplayable
from sandbox._host.state.logged_calls import LoggedCalls, arguments_of
from sandbox._host.values.result import SnippetError, Suspended
from sandbox._wire.messages import BUILT_IN_CALLS
from sandbox._wire.text import cut

_CALLS_NAMED = 20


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
