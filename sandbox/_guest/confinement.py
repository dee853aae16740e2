"""The resource limits and kernel restrictions that confine a guest.

The fork server prepares them once, and each guest applies them before it runs any snippet.
"""

import errno
import os
import resource
import signal
import struct
import sys
from pathlib import Path

from sandbox._guest import landlock, libc, seccomp
from sandbox._guest.channel import SOCKET_FD
from sandbox._wire import output
from sandbox._wire.messages import GuestConfig
from sandbox._wire.shortages import is_shortage

_PR_SET_PDEATHSIG = 1
_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION_3 = 0x20080522
_LOWEST_PRIORITY = 19
_LINUX = sys.platform == "linux"


class Confinement:
    def __init__(self, config: GuestConfig) -> None:
        self._name = f"sandbox-{config.language}".encode()
        self._server = os.getpid()
        self._filter: seccomp.Filter | None = None
        _lower(resource.RLIMIT_CORE, 0)
        _make_room_for_the_socket()
        if not _LINUX:
            return
        libc.prctl(seccomp.PR_SET_NAME, b"sandbox-spare")
        pages = int(Path("/proc/self/statm").read_bytes().split()[0])
        self._address_space = pages * resource.getpagesize() + output.SHARED_SIZE
        try:
            if config.isolation == "kernel":
                self._prepare(config)
        except (OSError, RuntimeError, ImportError) as error:
            raise OSError(self.explain(error)) from error

    def _prepare(self, config: GuestConfig) -> None:
        libc.prctl(_PR_SET_NO_NEW_PRIVS, 1)
        # Installed packages import some of their modules lazily, so they need to read their files.
        packages = [
            name for name in config.imports if name.partition(".")[0] not in sys.stdlib_module_names
        ]
        may_read = bool(packages) and landlock.available()
        self._filter = seccomp.Filter(may_read=may_read)
        if may_read:
            landlock.restrict_to_libraries(packages)
        libc.call("capset", struct.pack("Ii", _CAPABILITY_VERSION_3, 0), bytes(24))

    def enter(self, memory: int) -> None:
        os.closerange(3, SOCKET_FD)
        os.setpriority(os.PRIO_PROCESS, 0, _LOWEST_PRIORITY)
        _lower(resource.RLIMIT_NOFILE, SOCKET_FD)
        if not _LINUX:
            return
        if memory:
            _lower(resource.RLIMIT_AS, self._address_space + memory)
        # The kernel sends this signal when the thread that forked this process exits. That would be
        # unreliable in the host, but the fork server has only one thread.
        libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != self._server:
            os._exit(0)
        if self._filter:
            self._filter.install()

    def mark_in_use(self) -> None:
        """Rename the process, so that `ps` distinguishes a guest that is in use from a spare."""
        if _LINUX:
            libc.prctl(seccomp.PR_SET_NAME, self._name)

    @staticmethod
    def explain(error: Exception) -> str:
        if is_shortage(error):
            return f"cannot start a process: {error}"
        return (
            f"cannot confine the sandbox on this machine ({error}). It needs seccomp and the "
            "libseccomp library (the package libseccomp2 or libseccomp). To run without the "
            'kernel boundary, pass isolation="process".'
        )


def _make_room_for_the_socket() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard <= SOCKET_FD:
        raise OSError(
            errno.EMFILE, f"a sandbox needs a limit of {SOCKET_FD + 1} open files or more"
        )
    if 0 <= soft <= SOCKET_FD:
        resource.setrlimit(resource.RLIMIT_NOFILE, (SOCKET_FD + 1, hard))


def _lower(limit: int, value: int) -> None:
    _, hard = resource.getrlimit(limit)
    if hard != resource.RLIM_INFINITY:
        value = min(value, hard)
    resource.setrlimit(limit, (value, value))
