"""The resource limits and kernel restrictions that confine a guest.

The fork server prepares them once, and each guest applies them before it runs any snippet.
"""

import errno
import os
import resource
import signal
import socket
import struct
import sys
from pathlib import Path
from typing import NamedTuple

from sandbox._guest import environment, landlock, libc, seccomp
from sandbox._guest.channel import SOCKET_FD
from sandbox._guest.supervisor import Supervisor
from sandbox._wire import output
from sandbox._wire.bounds import MB
from sandbox._wire.folders import TEMPORARY, WORK
from sandbox._wire.messages import GuestConfig
from sandbox._wire.shortages import is_shortage

_PR_SET_PDEATHSIG = 1
_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION_3 = 0x20080522
_LOWEST_PRIORITY = 19
_MAPPED_BY_PACKAGES = 1024 * MB
_STACK_AND_RELOCATIONS = 32 * MB
_LINUX = sys.platform == "linux"


class Allowance(NamedTuple):
    """What the host has granted to one guest. A limit of 0 is no limit."""

    memory: int
    disk: int
    folder: int | None
    """The descriptor of its folder, if it has one."""


class Confinement:
    def __init__(self, config: GuestConfig) -> None:
        self._name = f"sandbox-{config.language}".encode()
        self._parent = os.getpid()
        self._filter: seccomp.Filter | None = None
        self._libraries = list(landlock.libraries(config.packages)) if config.packages else []
        _lower(resource.RLIMIT_CORE, 0)
        _make_room_for_the_socket()
        if not _LINUX:
            return
        libc.prctl(seccomp.PR_SET_NAME, b"sandbox-spare")
        pages = Path("/proc/self/statm").read_bytes().split()
        self._address_space = int(pages[0]) * resource.getpagesize() + output.SHARED_SIZE
        self._data = int(pages[5]) * resource.getpagesize()
        try:
            if config.isolation == "kernel":
                self._prepare(config)
        except (OSError, RuntimeError, ImportError) as error:
            raise OSError(self.explain(error)) from error

    def _prepare(self, config: GuestConfig) -> None:
        libc.prctl(_PR_SET_NO_NEW_PRIVS, 1)
        self._filter = seccomp.Filter(folder=config.folder, packages=bool(config.packages))
        libc.call("capset", struct.pack("Ii", _CAPABILITY_VERSION_3, 0), bytes(24))

    def enter(self, allowance: Allowance) -> None:
        os.setpriority(os.PRIO_PROCESS, 0, _LOWEST_PRIORITY)
        self._die_with_parent()
        if allowance.folder is None:
            os.closerange(3, SOCKET_FD)
            self._limit(allowance)
            if self._filter:
                self._filter.install()
        else:
            self._enter_folder(allowance.folder, allowance)

    def _enter_folder(self, folder: int, allowance: Allowance) -> None:
        os.closerange(3, folder)
        os.closerange(folder + 1, SOCKET_FD)
        os.fchdir(folder)
        work, temporary = (str(Path(part).absolute()) for part in (WORK, TEMPORARY))
        os.chdir(work)
        os.umask(0o022)
        environment.describe_guest(work, temporary, allowance.memory)
        if not self._filter:
            os.close(folder)
            self._limit(allowance)
            return
        handover = self._fork_from_supervisor(folder, allowance)
        self._limit(allowance)
        landlock.restrict(self._libraries, [work, temporary])
        listener = self._filter.install_with_listener()
        socket.send_fds(handover, [b"."], [listener])
        handover.detach()
        os.close(listener)  # with it, the guest could answer its own calls
        os.close(folder)

    def _fork_from_supervisor(self, folder: int, allowance: Allowance) -> socket.socket:
        """Make this process a supervisor, and return only in its child, which is the guest."""
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        ours, theirs = socket.socketpair()
        self._parent = os.getpid()
        if (guest := os.fork()) == 0:
            ours.close()
            os.setpgid(0, 0)
            self._die_with_parent()
            with theirs:
                return socket.socket(fileno=os.dup2(theirs.fileno(), seccomp.HANDOVER_FD))
        theirs.close()
        os.close(SOCKET_FD)
        libc.prctl(seccomp.PR_SET_NAME, b"sandbox-watcher")
        # The host pauses the two as a group, so that the supervisor cannot wake a paused guest.
        os.setpgid(guest, guest)
        os.setpgid(0, guest)
        memory = allowance.memory and self._data + allowance.memory + _STACK_AND_RELOCATIONS
        Supervisor(guest, folder, allowance.disk, memory).serve(ours)
        os._exit(0)

    def _limit(self, allowance: Allowance) -> None:
        memory, disk, folder = allowance
        _lower(resource.RLIMIT_NOFILE, SOCKET_FD)
        if disk and folder is not None:
            _lower(resource.RLIMIT_FSIZE, disk)
        if not (memory and _LINUX):
            return
        if folder is None or not self._libraries:
            _lower(resource.RLIMIT_AS, self._address_space + memory)
            return
        # Packages map far more than they use, such as the code of the parts that they load late.
        _lower(resource.RLIMIT_DATA, self._data + memory)
        _lower(resource.RLIMIT_AS, self._address_space + memory + disk + _MAPPED_BY_PACKAGES)

    def _die_with_parent(self) -> None:
        if _LINUX:
            # The kernel sends this signal when the thread that forked this process exits. That
            # would be unreliable in the host, but a fork server or a supervisor has one thread.
            libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() != self._parent:
                os._exit(0)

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
