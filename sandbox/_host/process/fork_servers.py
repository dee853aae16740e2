"""Keeps one fork server for each `GuestConfig`, and asks those servers for guests.

Nothing here belongs to an event loop, so all the loops in a process share the same servers.
"""

import atexit
import errno
import threading
import time
from contextlib import ExitStack, suppress

from sandbox._host.base.errors import SandboxError, SandboxUnavailable
from sandbox._host.base.per_process import PerProcess
from sandbox._host.process.connection import Connection
from sandbox._host.process.fork_server import Allowance, ForkServer, raise_descriptor_limit
from sandbox._wire.forking import GuestConfig, is_shortage

_SECONDS_TO_START = 90
_SECONDS_BETWEEN_CHECKS = 0.5
_SECONDS_BETWEEN_REQUESTS = 0.005


class ForkServers:
    """The servers of one process. A thread of its own stops their idle guests."""

    def __init__(self) -> None:
        # It is reentrant because a signal handler may fork, and the lock is held during a fork.
        self.lock = threading.RLock()
        self._current: dict[GuestConfig, ForkServer] = {}
        self._all: tuple[ForkServer, ...] = ()
        """One that is no longer current lasts while it has guests, which would die with it."""
        self._last_errors: dict[GuestConfig, str] = {}
        self._monitor: threading.Thread | None = None

    async def fork(self, config: GuestConfig, allowance: Allowance) -> Connection:
        """Connect to a fresh guest that has died, or has sent `Ready` or `Unavailable`."""
        deadline = time.monotonic() + _SECONDS_TO_START
        while time.monotonic() < deadline:
            try:
                self._start_monitor()
                if connection := await self._ask(self._server_for(config), allowance, deadline):
                    return connection
            except (OSError, MemoryError) as error:
                if getattr(error, "errno", None) == errno.EMFILE and raise_descriptor_limit():
                    continue
                kind = SandboxUnavailable if is_shortage(error) else SandboxError
                raise kind(f"cannot start a sandbox: {str(error) or 'out of memory'}") from error
        raise SandboxUnavailable(
            f"cannot start a sandbox: its fork server gave no process in {_SECONDS_TO_START:g} s"
            f"{self.last_error(config)}"
        )

    def last_error(self, config: GuestConfig) -> str:
        """Quote the last server of this kind that was given up, as the end of a sentence."""
        return f". It wrote:\n{error}" if (error := self._last_errors.get(config)) else ""

    def warm(self, config: GuestConfig) -> None:
        """Start the fork server early, so that it loads while the host does other work."""
        with suppress(OSError):  # `fork` will meet the same error and report it
            self._server_for(config, is_early=True)

    def restock(self, config: GuestConfig, allowance: Allowance) -> None:
        """Fork a few spare guests ahead of time. Errors are left for the next `fork` to report."""
        with self.lock, suppress(OSError, KeyError):
            self._current[config].restock(allowance)

    def retire_server_of(self, connection: Connection) -> bool:
        """Have the next `fork` start a new server, in place of one that failed to load.

        Return whether the failure may be out of date, as when a package has been installed since.
        """
        for server in self._all:
            if connection in server.connections:
                self._retire(server)
                return server.is_early
        return False

    def stop(self) -> None:
        with self.lock:
            servers, self._current, self._all = self._all, {}, ()
        for server in servers:
            server.stop()

    def disown(self) -> None:
        for server in self._all:
            server.disown()

    async def _ask(
        self, server: ForkServer, allowance: Allowance, deadline: float
    ) -> Connection | None:
        """Wait for a guest from one server. Return `None` once it is no use to wait any longer."""
        import anyio  # a program's first server starts sooner without this

        asked = time.monotonic()
        connection = None
        with ExitStack() as unless_answered:
            while time.monotonic() < deadline:
                with self.lock:
                    if not self._is_current(server):
                        return None
                    if not connection and (connection := server.take(allowance)):
                        unless_answered.callback(connection.close)
                if connection and await _answers_soon(connection):
                    server.last_answer = time.monotonic()
                    unless_answered.pop_all()
                    return connection
                if not server.alive or server.is_silent(asked):
                    self._retire(server)
                elif not connection:
                    # Tasks on several event loops cannot all wait for one socket to be writable.
                    await anyio.sleep(_SECONDS_BETWEEN_REQUESTS)
        return None

    def _server_for(self, config: GuestConfig, *, is_early: bool = False) -> ForkServer:
        with self.lock:
            if config in self._current and not self._current[config].alive:
                self._retire(self._current[config])
            if config not in self._current:
                self._current[config] = ForkServer(config, is_early=is_early)
                self._all += (self._current[config],)
            return self._current[config]

    def _retire(self, server: ForkServer) -> None:
        with self.lock:
            if self._is_current(server):
                del self._current[server.config]
                self._last_errors[server.config] = server.last_error()
                server.drop_spares()

    def _is_current(self, server: ForkServer) -> bool:
        return self._current.get(server.config) is server

    def _start_monitor(self) -> None:
        with self.lock:
            if self._monitor:
                return
            monitor = threading.Thread(target=self._watch, name="sandbox-monitor", daemon=True)
            try:
                monitor.start()
            except RuntimeError as error:
                raise SandboxUnavailable(f"cannot start a sandbox: {error}") from error
            self._monitor = monitor

    def _watch(self) -> None:
        # This is a thread because a session has no task, and perhaps no loop, between its runs.
        while True:
            time.sleep(_SECONDS_BETWEEN_CHECKS)
            with suppress(OSError, MemoryError):  # the next round tries again
                for server in self._all:
                    self._stop_what_is_idle(server)

    def _stop_what_is_idle(self, server: ForkServer) -> None:
        for connection in server.connections.copy():
            connection.stop_if_idle()
        with self.lock:
            if server.connections or self._is_current(server):
                return
        server.stop()
        with self.lock:
            self._all = tuple(each for each in self._all if each is not server)


async def _answers_soon(connection: Connection) -> bool:
    import anyio

    if not connection.poll():
        with anyio.move_on_after(_SECONDS_BETWEEN_CHECKS):
            await anyio.wait_readable(connection.socket)
        return bool(connection.poll())
    return True


# Without the lock, a child could inherit the guest's end of a socket that was being handed over.
# The parent would then never see that socket close when the guest died.
servers = PerProcess(ForkServers, around_fork=lambda each: each.lock, disown=ForkServers.disown)
atexit.register(lambda: servers.get().stop())
