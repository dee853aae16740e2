"""Asks a guest for the errors in some code. The host itself never parses untrusted source."""

import anyio

from sandbox._host.base.errors import GuestLost, violation
from sandbox._host.session.guest import SessionGuest
from sandbox._host.state.snapshots import SessionState
from sandbox._host.values.result import SnippetError, error_from
from sandbox._wire import bounds
from sandbox._wire.messages import CheckCode, CodeChecked, Interface


async def check_code(
    guest: SessionGuest, source: bytes, interface: Interface
) -> list[SnippetError]:
    if not guest.is_mid_run:
        return await _check_in(guest, source, interface)
    # The session's own guest cannot answer until its run has been continued.
    guest.check_open()
    other = SessionGuest(guest.config, guest.limits, guest.host_code, SessionState())
    try:
        return await _check_in(other, source, interface)
    finally:
        other.reset()


async def _check_in(guest: SessionGuest, source: bytes, interface: Interface) -> list[SnippetError]:
    error = SnippetError("timeout", f"the code took more than {bounds.SECONDS_TO_CHECK} s to check")
    try:
        process = await guest.make_ready(interface)
        guest.send(interface, CheckCode(source))
        with anyio.move_on_after(bounds.SECONDS_TO_CHECK):
            reply = await process.receive()
            if not isinstance(reply, CodeChecked):
                raise violation("a message out of turn")
            guest.restock_spares()
            process.take_output()
            return [error_from(failure) for failure in reply.failures[: bounds.CHECKED_ERRORS]]
    except GuestLost as cause:
        error = SnippetError("crashed", str(cause))
    except BaseException:
        await guest.discard_after_interruption()
        raise
    await guest.discard()
    return [error]
