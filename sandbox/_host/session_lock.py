"""The lock that a task holds while it uses a session's guest."""

import weakref
from functools import partial

import anyio

from sandbox._host.connection import Connection
from sandbox._host.per_process import PerProcess


class SessionLock:
    """Lets one task at a time use a session. While no task holds it, the guest counts as idle."""

    def __init__(self) -> None:
        # The task that holds the lock at a fork does not run in the child, and cannot release it.
        self._lock = PerProcess(partial(anyio.Lock, fast_acquire=True))
        self._guest: weakref.ref[Connection] | None = None

    def watch(self, guest: Connection) -> None:
        self._guest = weakref.ref(guest)

    def locked(self) -> bool:
        return self._lock.get().locked()

    async def __aenter__(self) -> None:
        await self._lock.get().acquire()
        if self._guest and (guest := self._guest()):
            guest.mark_busy()

    async def __aexit__(self, *_: object) -> None:
        if self._guest and (guest := self._guest()):
            guest.mark_idle()
        self._lock.get().release()
