"""Starts one fork server for each `GuestConfig`, and asks those servers for guests.

Nothing here belongs to an event loop, so all the loops in a process share the same servers.
"""

import atexit
import errno
import os
import signal
import socket
import subprocess
import sys
import threading
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import anyio
import msgspec

from sandbox._host.errors import SandboxError
from sandbox._wire.messages import FORK_REQUEST, GuestConfig
from sandbox._wire.output import SHARED_SIZE, OutputTail
from sandbox._wire.shared_memory import anonymous_file, attach

_SPARES = 3
_DESCRIPTORS_LEFT_FOR_OTHERS = 256
_ENTRY_POINT = Path(__file__).parent.parent / "_guest" / "__main__.py"


class Connection(NamedTuple):
    """The host's ends of what it shares with one guest."""

    socket: socket.socket
    tail: OutputTail


class _ForkServer:
    def __init__(self, config: GuestConfig) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            search_path = [str(Path(entry).absolute()) for entry in sys.path]
            arguments = [str(theirs.fileno()), msgspec.json.encode(config).decode(), *search_path]
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-X", "utf8", _ENTRY_POINT, *arguments],
                env={},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                # In its own process group, the server can kill itself and all its guests at once,
                # and a Ctrl-C in the host's terminal does not reach them.
                start_new_session=True,
            )
        self._control.setblocking(False)
        self._spares: deque[tuple[int, Connection]] = deque()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def take(self, memory: int) -> Connection:
        for spare in self._spares:
            if spare[0] == memory:
                self._spares.remove(spare)
                return spare[1]
        if len(self._spares) == _SPARES:
            self._spares.popleft()[1].socket.close()
        return self._request(memory, spare=False)

    def restock(self, memory: int) -> None:
        while len(self._spares) < _SPARES:
            self._spares.append((memory, self._request(memory, spare=True)))

    def _request(self, memory: int, *, spare: bool) -> Connection:
        request = FORK_REQUEST.pack(memory, spare)
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                with anonymous_file() as file:
                    file.truncate(SHARED_SIZE)
                    tail = OutputTail(attach(file.fileno(), SHARED_SIZE))
                    socket.send_fds(self._control, [request], [theirs.fileno(), file.fileno()])
            except OSError:
                ours.close()
                raise
        _raise_descriptor_limit(ours.fileno())
        ours.setblocking(False)
        return Connection(ours, tail)

    def disconnect(self) -> None:
        self._control.close()
        while self._spares:
            self._spares.pop()[1].socket.close()

    def stop(self) -> None:
        """End the server and every guest that it made."""
        self.disconnect()
        if self.alive:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


_lock = threading.Lock()
_servers: dict[GuestConfig, _ForkServer] = {}


async def fork(config: GuestConfig, memory: int) -> Connection:
    """Connect to a fresh guest. Its first message is `Ready` or `Unavailable`."""
    while True:
        try:
            with _lock:
                return _server_for(config).take(memory)
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.ETOOMANYREFS, errno.EPIPE):
                raise SandboxError(f"cannot start a sandbox: {error}") from error
        # The server's queue is full, or the server is dying. Sleep and retry, because tasks on
        # several event loops cannot all wait for its one socket to become writable.
        await anyio.sleep(0.005)


def warm(config: GuestConfig) -> None:
    """Start the fork server early, so that it loads while the host does other work."""
    with _lock, suppress(OSError):  # `fork` will meet the same error and report it
        _server_for(config)


def _server_for(config: GuestConfig) -> _ForkServer:
    if config in _servers and not _servers[config].alive:
        _servers.pop(config).stop()
    if config not in _servers:
        _servers[config] = _ForkServer(config)
    return _servers[config]


def restock(config: GuestConfig, memory: int) -> None:
    """Fork a few spare guests ahead of time. Errors are left for the next `fork` to report."""
    with _lock, suppress(OSError, KeyError):
        _servers[config].restock(memory)


def retire(config: GuestConfig) -> None:
    """Stop and forget a server, so that the next `fork` starts a new one if this failed to load."""
    with _lock:
        if server := _servers.pop(config, None):
            server.stop()


def _raise_descriptor_limit(descriptor: int) -> None:
    """Raise the soft limit on open descriptors if `descriptor` is close to it.

    Each sandbox holds one descriptor, and the usual soft limit is only 1,024.
    """
    import resource  # absent on Windows, where the import of this module must still work

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != hard and 0 < soft < descriptor + _DESCRIPTORS_LEFT_FOR_OTHERS:
        wanted = 2 * soft if hard == resource.RLIM_INFINITY else min(2 * soft, hard)
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


@atexit.register
def _stop_all() -> None:
    for config in list(_servers):
        retire(config)


def _forget_all() -> None:
    """In a forked copy of the host, close the sockets inherited from the parent.

    A server exits when it reads end of file, which it never would while a copy stayed open.
    """
    global _lock
    _lock = threading.Lock()
    while _servers:
        _servers.popitem()[1].disconnect()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_all)
