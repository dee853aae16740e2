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
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

import msgspec

from sandbox._guest.channel import SOCKET_FD
from sandbox._guest.confinement import (
    environment,
    landlock,
    libc,
    libraries,
    links,
    seccomp,
    without_landlock,
)
from sandbox._guest.confinement.supervisor import Supervisor
from sandbox._wire import output
from sandbox._wire.bounds import MB, PASS_PROCESS_ISOLATION
from sandbox._wire.folders import READABLE, TEMPORARY, WORK, Readable
from sandbox._wire.forking import GuestConfig, is_shortage

_PR_SET_PDEATHSIG = 1
_PR_SET_NO_NEW_PRIVS = 38
_PR_SET_PTRACER = 0x59616D61
_CAPABILITY_VERSION_3 = 0x20080522
_SPARE_NAME = b"sandbox-spare"
_LOWEST_PRIORITY = 19
_MAPPED_BY_PACKAGES = 1024 * MB
_STACK_AND_RELOCATIONS = 32 * MB
_LINUX = sys.platform == "linux"


class GuestAllowance(NamedTuple):
    """What the host has granted to one guest. A limit of 0 is no limit."""

    memory: int
    disk: int
    folder: int | None
    """The descriptor of its folder, if it has one."""
    timezone: str


class Confinement:
    def __init__(self, config: GuestConfig) -> None:
        self._guest_name = f"sandbox-{config.language}".encode()
        self._server = os.getpid()
        self._filter: seccomp.Filter | None = None
        self._supervision: seccomp.Filter | None = None
        self._to_supervisor = -1
        self._mounted_size = 0
        self._libraries = libraries.for_landlock(config.packages) if config.threads else []
        self._lacks_landlock = config.lacks_landlock
        _lower(resource.RLIMIT_CORE, 0)
        if not _LINUX:
            return
        libc.prctl(seccomp.PR_SET_NAME, _SPARE_NAME)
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
        seccomp.load_library()
        self._filter = seccomp.allow_list(folder=config.folder, threads=config.threads)
        if config.folder:
            self._supervision = seccomp.supervision()
        libc.call("capset", struct.pack("Ii", _CAPABILITY_VERSION_3, 0), bytes(24))

    def fork(self, allowance: GuestAllowance) -> bool:
        """Fork a guest, and its supervisor if it needs one. Return whether this is the guest."""
        if not self._supervision:
            return os.fork() == 0
        to_supervisor, to_guest = socket.socketpair()
        with to_supervisor, to_guest:
            if (guest := os.fork()) == 0:
                self._to_supervisor = to_supervisor.detach()
                return True
            # If this fails, the guest finds its socket closed and tells the host.
            with suppress(OSError):
                # The host stops the two as a group, so that a supervisor cannot wake its guest.
                os.setpgid(guest, guest)
                if os.fork() == 0:
                    self._supervise(guest, to_guest, allowance)
        return False

    def _supervise(
        self, guest: int, to_guest: socket.socket, allowance: GuestAllowance
    ) -> NoReturn:
        try:
            assert allowance.folder is not None
            os.setpgid(0, guest)
            self._detach(keep=[to_guest.fileno(), allowance.folder])
            libc.prctl(seccomp.PR_SET_NAME, b"sandbox-watcher")
            memory = allowance.memory and self._data + allowance.memory + _STACK_AND_RELOCATIONS
            Supervisor(guest, allowance.folder, allowance.disk, memory).serve(to_guest)
        finally:
            os._exit(0)

    def enter(self, allowance: GuestAllowance) -> None:
        environment.set_time_zone(allowance.timezone)
        if allowance.folder is None:
            self._detach()
        else:
            self._enter_folder(allowance.folder, allowance.memory)
        if self._lacks_landlock:
            without_landlock.start_threads()
        self._limit(allowance)
        if self._filter and self._lacks_landlock:
            self._filter.install_in_every_thread()
        elif self._filter:
            self._filter.install()

    def _enter_folder(self, folder: int, memory: int) -> None:
        os.fchdir(folder)
        work, temporary = (str(Path(part).absolute()) for part in (WORK, TEMPORARY))
        mounts = [Readable(*each) for each in msgspec.msgpack.decode(Path(READABLE).read_bytes())]
        mounted = [path for each in mounts for path in each.paths]
        self._mounted_size = sum(each.size for each in mounts)
        if mounted:
            links.hide_links(but={inode for each in mounts for inode in each.own_links})
        os.chdir(work)
        os.umask(0o022)
        environment.describe_guest(work, temporary, memory)
        if not self._supervision:
            return self._detach()
        self._detach(keep=[self._to_supervisor])
        with suppress(OSError):  # Yama may keep a sibling from reading the arguments of a call
            libc.prctl(_PR_SET_PTRACER, self._server)
        landlock.restrict(self._libraries, [work, temporary], mounted)
        with socket.socket(fileno=self._to_supervisor) as supervisor, suppress(ConnectionError):
            listeners = self._listen(self._supervision)
            socket.send_fds(supervisor, [b"."], listeners)
            for listener in listeners:
                os.close(listener)  # with it, the guest could answer its own calls
            if supervisor.recv(1):
                return None
        raise OSError(errno.EAGAIN, "the guest's supervisor did not start")

    @staticmethod
    def _listen(supervision: seccomp.Filter) -> list[int]:
        try:
            return [supervision.install_with_listener()]
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
        # A process can have only one listener, and some container runtimes have taken it. The
        # guest can then read its files and load packages, but can write nothing.
        seccomp.supervision(refuse=True).install()
        return []

    def _detach(self, keep: Sequence[int] = ()) -> None:
        """Let go of the fork server's descriptors and priority, and arrange to die with it."""
        first = 3
        for kept in (*sorted(keep), SOCKET_FD):
            os.closerange(first, kept)
            first = kept + 1
        os.setpriority(os.PRIO_PROCESS, 0, _LOWEST_PRIORITY)
        if _LINUX:
            # The kernel sends this signal when the thread that forked this process exits. That
            # would be unreliable in the host, but the fork server has only one thread.
            libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() != self._server:
                os._exit(0)

    def _limit(self, allowance: GuestAllowance) -> None:
        memory, disk, folder, _ = allowance
        _lower(resource.RLIMIT_NOFILE, SOCKET_FD)
        if disk and folder is not None:
            _lower(resource.RLIMIT_FSIZE, disk)
        if not (memory and _LINUX):
            return
        if not self._libraries:
            _lower(resource.RLIMIT_AS, self._address_space + memory)
            return
        # Packages map far more than they use, such as the code of the parts that they load late.
        _lower(resource.RLIMIT_DATA, self._data + memory)
        files = disk + self._mounted_size
        _lower(resource.RLIMIT_AS, self._address_space + memory + files + _MAPPED_BY_PACKAGES)

    def mark_in_use(self) -> None:
        """Rename the process, so that `ps` distinguishes a guest that is in use from a spare."""
        if _LINUX:
            libc.prctl(seccomp.PR_SET_NAME, self._guest_name)

    @staticmethod
    def explain(error: Exception) -> str:
        if is_shortage(error):
            return f"cannot start a process: {error}"
        return (
            f"cannot confine the sandbox on this machine ({error}). It needs seccomp and the "
            "libseccomp library (the package libseccomp2 or libseccomp). To run without the "
            f"kernel boundary, {PASS_PROCESS_ISOLATION}."
        )


def make_room_for_the_socket() -> None:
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
