"""Gets a session a guest that is ready for the next snippet, or for the rest of the last one."""

import re

from sandbox._host.base.memory import MemoryAccount
from sandbox._host.base.slices import in_slices
from sandbox._host.process.guest_process import GuestProcess
from sandbox._host.session.guest import SessionGuest
from sandbox._host.session.progress import Progress
from sandbox._host.session.replay import replay
from sandbox._host.state.log_entries import Unreplayable
from sandbox._host.state.logged_calls import calls_in
from sandbox._wire.messages import Interface
from sandbox._wire.text import cut


async def make_ready(
    guest: SessionGuest, interface: Interface, memory: MemoryAccount | None = None
) -> GuestProcess:
    """Make sure that a live guest holds the variables, and that the host has their snapshot."""
    if guest.log.unfinished:
        await guest.collect_snapshot()
        if guest.is_mid_run:
            await guest.discard()
        await guest.collect_files_for_later()
    if guest.process and not guest.process.is_idle:
        await guest.discard()
    if guest.config.folder and guest.is_opened:
        await guest.prepare_folder()
    if memory:
        guest.log.count_in(memory)
    guest.check_open()
    if guest.process and guest.is_opened:
        return guest.process
    await guest.collect_files_for_later()  # a run may have been cancelled
    return await guest.restore(interface)


async def resume_run(guest: SessionGuest, interface: Interface, memory: MemoryAccount) -> Progress:
    """Get a guest to the point at which the unfinished run stopped, or raise `Unreplayable`."""
    log = guest.log
    called, open_calls = await in_slices(calls_in, log.run_entries())
    log.set_open_calls(open_calls.values())
    _check_functions(guest, interface, called)
    log.count_in(memory)
    if (progress := guest.suspended) and guest.process and guest.process.is_idle:
        guest.suspended = None
        return progress
    if log.problem:
        raise Unreplayable(log.problem)
    return await replay(guest, memory)


async def settle(guest: SessionGuest) -> None:
    """Bring the host's variables, files and log up to date with an idle guest."""
    await guest.collect_snapshot_or_lose_all()
    if not guest.is_mid_run:
        await guest.collect_files_for_later()


def _check_functions(guest: SessionGuest, interface: Interface, called: set[str]) -> None:
    """Refuse to resume if a function is gone that the snippet has called, or that it names."""
    assert guest.log.unfinished
    if gone := guest.log.interface.functions.keys() - interface.functions.keys():
        words = set(re.findall(r"\w+", guest.log.unfinished.code.decode(errors="replace")))
        for name in sorted(gone):
            if name in called or words.issuperset(name.split(".")):
                raise Unreplayable(f"the function {cut(name, 100)} is no longer provided")
