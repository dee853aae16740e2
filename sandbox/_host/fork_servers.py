"""The fork servers' client. It holds nothing of any event loop, so every loop shares it."""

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

import anyio
import msgspec

from sandbox._host.errors import SandboxError
from sandbox._wire.messages import FORK_REQUEST, GuestConfig

_SPARES = 3
_DESCRIPTORS_LEFT_FOR_OTHERS = 256
_ENTRY_POINT = Path(__file__).parent.parent / "_guest" / "__main__.py"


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
                # Its own group, which it can kill whole, and which Ctrl-C does not reach.
                start_new_session=True,
            )
        self._control.setblocking(False)
        self._spares: deque[tuple[int, socket.socket]] = deque()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def take(self, memory: int) -> socket.socket:
        for spare in self._spares:
            if spare[0] == memory:
                self._spares.remove(spare)
                return spare[1]
        if len(self._spares) == _SPARES:
            self._spares.popleft()[1].close()
        return self._request(memory, spare=False)

    def restock(self, memory: int) -> None:
        while len(self._spares) < _SPARES:
            self._spares.append((memory, self._request(memory, spare=True)))

    def _request(self, memory: int, *, spare: bool) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                socket.send_fds(
                    self._control, [FORK_REQUEST.pack(memory, spare)], [theirs.fileno()]
                )
            except OSError:
                ours.close()
                raise
        _make_room_above(ours.fileno())
        ours.setblocking(False)
        return ours

    def disconnect(self) -> None:
        self._control.close()
        while self._spares:
            self._spares.pop()[1].close()

    def stop(self) -> None:
        """End the server and every guest that it made."""
        self.disconnect()
        if self.alive:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


_lock = threading.Lock()
_servers: dict[GuestConfig, _ForkServer] = {}


async def fork(config: GuestConfig, memory: int) -> socket.socket:
    """A socket to a fresh guest, which will speak first."""
    while True:
        try:
            with _lock:
                return _server_for(config).take(memory)
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.ETOOMANYREFS, errno.EPIPE):
                raise SandboxError(f"cannot start a sandbox: {error}") from error
        # The server's queue is full, or it is dying. Waiters on many loops cannot share its socket.
        await anyio.sleep(0.005)


def warm(config: GuestConfig) -> None:
    """Let the server load while the host is still getting ready."""
    with _lock, suppress(OSError):  # `fork` will say why
        _server_for(config)


def _server_for(config: GuestConfig) -> _ForkServer:
    if config in _servers and not _servers[config].alive:
        _servers.pop(config).stop()
    if config not in _servers:
        _servers[config] = _ForkServer(config)
    return _servers[config]


def restock(config: GuestConfig, memory: int) -> None:
    """Have a few guests wait ready. If that fails, the next `fork` will say why."""
    with _lock, suppress(OSError, KeyError):
        _servers[config].restock(memory)


def retire(config: GuestConfig) -> None:
    """Drop a server that could not load, so that a later try starts afresh."""
    with _lock:
        if server := _servers.pop(config, None):
            server.stop()


def _make_room_above(descriptor: int) -> None:
    """Each sandbox holds one descriptor, and the usual soft limit is only 1,024."""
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
    """A forked host must not keep its parent's servers from seeing end of file."""
    global _lock
    _lock = threading.Lock()
    while _servers:
        _servers.popitem()[1].disconnect()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_all)
