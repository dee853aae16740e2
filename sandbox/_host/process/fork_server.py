"""The host's handle on one fork server, with the guests that it has asked that server for."""

import errno
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from sandbox._host.process.connection import Connection
from sandbox._wire.folders import opened_folder
from sandbox._wire.forking import FORK_REQUEST, GuestConfig
from sandbox._wire.output import SHARED_SIZE, OutputTail
from sandbox._wire.shared_memory import anonymous_file, attach

# Windows lacks this module. It is not imported on first use, because an import needs a descriptor.
if sys.platform != "win32":
    import resource

_LEFT_FOR_OTHERS = 256
_SPARES = 3
# This is long because a new server first imports the allowed packages, perhaps from a slow disk.
_SECONDS_TO_LOAD = 60
_SECONDS_TO_ANSWER = 5
_SECONDS_TO_DIE = 1
_ERROR_SIZE = 1000
_TO_START = ("LD_LIBRARY_PATH",)
"""The variables without which some builds of Python cannot start. The server then clears them."""
_ENTRY_POINT = Path(__file__).parents[2] / "_guest" / "__main__.py"
# These isolate Python as -I does, but let it read the hash seed. The entry point explains -S.
_PYTHON_OPTIONS = ["-s", "-P", "-X", "utf8", *(["-S"] if sys.version_info < (3, 12) else [])]


def raise_descriptor_limit(descriptor: int | None = None) -> bool:
    """Raise the soft limit on open descriptors, unless `descriptor` is far below it.

    Each sandbox holds one, and the usual soft limit is 1,024. Return whether it was raised.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != hard and soft > 0 and (descriptor is None or soft < descriptor + _LEFT_FOR_OTHERS):
        wanted = 2 * soft if hard == resource.RLIM_INFINITY else min(2 * soft, hard)
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return True
    return False


class Allowance(NamedTuple):
    """What one guest is given. A limit of 0 is no limit."""

    memory: int
    disk: int = 0
    folder: Path | None = None
    grants: int = 0
    """Tells apart the lists of mounted paths that the folder has had. A guest reads only one."""
    timezone: str = "UTC"
    """It is no part of the `GuestConfig`, so that all zones share one fork server."""


class ForkServer:
    def __init__(self, config: GuestConfig, *, is_early: bool = False) -> None:
        self.config = config
        self.is_early = is_early
        """Whether it was started before any guest was wanted."""
        self.connections: set[Connection] = set()
        """Those that are open, including the spares. Each removes itself, from any thread."""
        self.last_answer: float | None = None
        """When one of its guests last arrived. It is `None` while the server may be loading."""
        self._spares: deque[tuple[Allowance, Connection]] = deque()
        self._control, theirs = socket.socketpair()
        with theirs, ExitStack() as on_failure:
            on_failure.enter_context(self._control)
            self._errors = on_failure.enter_context(anonymous_file())
            self._process = _start(config, theirs.fileno(), self._errors.fileno())
            on_failure.pop_all()
        self._control.setblocking(False)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def last_error(self) -> str:
        """Return the end of what it wrote to standard error as it loaded. No guest writes there."""
        descriptor = self._errors.fileno()
        start = max(os.fstat(descriptor).st_size - _ERROR_SIZE, 0)
        return os.pread(descriptor, _ERROR_SIZE, start).decode(errors="replace").strip()

    def is_silent(self, asked: float) -> bool:
        """Say whether to give up on the server, for a request that has waited since `asked`."""
        if self._is_stopped():
            return True
        if self.last_answer is None:
            return time.monotonic() > asked + _SECONDS_TO_LOAD
        # A server that is answering other requests is only busy.
        return time.monotonic() > max(asked, self.last_answer) + _SECONDS_TO_ANSWER

    def take(self, allowance: Allowance) -> Connection | None:
        """Return a spare, or ask for a guest. Return `None` if the server can take no request."""
        for spare in self._spares:
            if spare[0] == allowance:
                self._spares.remove(spare)
                return spare[1]
        if len(self._spares) == _SPARES:
            self._spares.popleft()[1].close()
        return self._request(allowance, spare=False)

    def restock(self, allowance: Allowance) -> None:
        while len(self._spares) < _SPARES and (spare := self._request(allowance, spare=True)):
            self._spares.append((allowance, spare))

    def drop_spares(self) -> None:
        while self._spares:
            self._spares.pop()[1].close()

    def stop(self) -> None:
        """End the server and every guest that it made."""
        self._control.close()
        self._errors.close()
        self.drop_spares()
        if self.alive:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # it may be stuck in the kernel
            self._process.wait(_SECONDS_TO_DIE)

    def disown(self) -> None:
        """In a forked copy of the host, let go of the server and its guests, and leave them alive.

        A server exits when it reads end of file, which it never would while a copy stayed open.
        """
        self._control.close()
        self._errors.close()
        Connection.disown_all(self.connections)
        self.drop_spares()

    def _request(self, allowance: Allowance, *, spare: bool) -> Connection | None:
        ours, theirs = socket.socketpair()
        with ExitStack() as on_failure:
            on_failure.enter_context(ours)
            with theirs, anonymous_file() as file, ExitStack() as opened:
                file.truncate(SHARED_SIZE)
                tail = OutputTail(attach(file.fileno(), SHARED_SIZE))
                descriptors = [theirs.fileno(), file.fileno()]
                if allowance.folder:
                    descriptors.append(opened.enter_context(opened_folder(str(allowance.folder))))
                zone = allowance.timezone.encode()
                request = FORK_REQUEST.pack(allowance.memory, allowance.disk, spare, zone)
                if not self._send(request, *descriptors):
                    return None
            on_failure.pop_all()
        raise_descriptor_limit(ours.fileno())
        ours.setblocking(False)
        self.connections.add(connection := Connection(ours, tail, self.connections.discard))
        return connection

    def _send(self, request: bytes, *descriptors: int) -> bool:
        try:
            socket.send_fds(self._control, [request], descriptors)
        except OSError as error:
            # The server's queue is full, or the server is dying.
            if error.errno in (errno.EAGAIN, errno.ETOOMANYREFS, errno.EPIPE, errno.ECONNRESET):
                return False
            raise
        return True

    def _is_stopped(self) -> bool:
        if hasattr(os, "waitid"):  # on macOS, Python has it only from 3.13
            with suppress(ChildProcessError):
                without_waiting = os.WSTOPPED | os.WNOHANG | os.WNOWAIT
                return os.waitid(os.P_PID, self._process.pid, without_waiting) is not None
        return False


def _folder_root() -> Path:
    from sandbox._host.files.folder import folder_root  # other servers start sooner without this

    return folder_root.get().path()


def _start(config: GuestConfig, control: int, errors: int) -> subprocess.Popen[bytes]:
    search_path = [str(Path(entry).absolute()) for entry in sys.path]
    arguments = [str(control), json.dumps(config), *search_path]
    return subprocess.Popen(
        [sys.executable, *_PYTHON_OPTIONS, _ENTRY_POINT, *arguments],
        # A replay needs sets to have the same order in every guest.
        env={"PYTHONHASHSEED": "0"} | {k: os.environ[k] for k in _TO_START if k in os.environ},
        cwd=_folder_root() if config.folder or config.packages else "/",
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=errors,
        pass_fds=[control],
        # In its own process group, the server can kill itself and all its guests at once, and a
        # Ctrl-C in the host's terminal does not reach them.
        start_new_session=True,
    )
