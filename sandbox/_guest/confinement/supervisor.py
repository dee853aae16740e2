"""A process beside each guest that has a folder. It enforces what the kernel has no limit for.

An unprivileged process cannot limit the size of a folder or the number of its own threads. So the
seccomp filter makes each call that could add to either wait until the supervisor has agreed to it.
A supervisor runs no code of a snippet, and serves one guest, so it can delay no other.
"""

import fcntl
import mmap
import os
import select
import signal
import socket
import struct
import time
from contextlib import suppress
from pathlib import Path

from sandbox._guest.confinement import libc, seccomp
from sandbox._guest.confinement.quota import Quota, SystemCall
from sandbox._wire.bounds import KB
from sandbox._wire.folders import HOST_WROTE, OUT_OF_THREADS, TOUCHED

_NOTIFICATION = struct.Struct("=QIIiIQ6Q")
_ARGUMENTS = 6
"""The first of its fields that are the call's arguments."""
_RESPONSE = struct.Struct("=QqiI")
_RECEIVE, _SEND, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082104
_CONTINUE = 1
_WAKE_ON_THE_SAME_CPU = 1
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434
_MEMORY_FIELDS = (b"RssAnon:", b"VmSwap:", b"VmPTE:")
_SECONDS_BETWEEN_CHECKS = 0.05
_SECONDS_TO_STOP = 0.0001


class Supervisor:
    def __init__(self, guest: int, folder: int, disk: int, memory: int) -> None:
        """`memory` is the most that the guest may have written to, or 0 for no limit."""
        self._guest = Path(f"/proc/{guest}")
        self._pidfd = libc.call("syscall", _PIDFD_OPEN, guest, 0)
        # The guest's Landlock rule is for this file's inode, which lasts only while it is open.
        os.open(self._guest / "maps", os.O_PATH)
        self._folder, self._memory = folder, memory
        self._quota = Quota(guest, folder, disk)
        self._names = {seccomp.number_of(name): name for name in seccomp.SUPERVISED}
        self._touched = mmap.mmap(os.open(TOUCHED, os.O_RDWR, dir_fd=folder), HOST_WROTE + 1)
        self._touched[1], self._touched[HOST_WROTE] = False, True
        self._has_mapped_a_file = False
        self._response = bytearray(_RESPONSE.size)
        """`ioctl` is slower with bytes, which it first tries to write to."""

    def serve(self, handover: socket.socket) -> None:
        """Answer the guest's calls until it is gone. If anything goes wrong, kill it."""
        with handover:
            is_confined, listeners, _, _ = socket.recv_fds(handover, 1, 1)
            if not is_confined:  # the guest is telling the host why
                return
            handover.send(b".")
        try:
            self._watch(listeners[0] if listeners else None)
        finally:
            self._signal(signal.SIGKILL)

    def _watch(self, listener: int | None) -> None:
        poll = select.poll()
        poll.register(self._pidfd, select.POLLIN)
        if listener is not None:
            poll.register(listener, select.POLLIN)
            with suppress(OSError):  # this only saves time, from Linux 6.6 on
                fcntl.ioctl(listener, _SET_FLAGS, _WAKE_ON_THE_SAME_CPU)
        while self._is_within_limits():
            next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS
            while (wait := next_check - time.monotonic()) > 0:
                for ready, events in poll.poll(wait * 1000):
                    if ready != listener or events != select.POLLIN:
                        return
                    try:  # noqa: SIM105  (`suppress` would slow every write)
                        self._answer(ready)
                    except (FileNotFoundError, InterruptedError):  # a signal withdrew the call
                        pass

    def _answer(self, listener: int) -> None:
        notification = bytearray(_NOTIFICATION.size)
        fcntl.ioctl(listener, _RECEIVE, notification)
        fields = _NOTIFICATION.unpack(notification)
        key, name = fields[0], self._names[fields[3]]
        if name == "mmap":
            self._has_mapped_a_file = True
            if self._is_open_for_writing(fields[_ARGUMENTS + 4]):
                self._touched[:2] = b"\1\1"
        else:
            self._touched[0] = True
        if self._touched[HOST_WROTE]:
            error = None
        elif name == "write" and self._quota.take_for_write(fields[_ARGUMENTS + 2]):
            error = 0
        else:
            error = self._quota.decide(SystemCall(name, fields[1], fields[_ARGUMENTS:]))
        if error is None:
            # Stopping the guest withdraws the call, and the kernel makes it again afterwards.
            self._measure(for_a_call=True)
        elif name == "clone" and not error and not libc.can_start_a_thread():
            # The guest has the same limits. Arrow would wait for ever for the missing thread.
            os.close(os.open(OUT_OF_THREADS, os.O_CREAT, 0o600, dir_fd=self._folder))
            self._signal(signal.SIGKILL)
        else:
            _RESPONSE.pack_into(self._response, 0, key, 0, -error, 0 if error else _CONTINUE)
            fcntl.ioctl(listener, _SEND, self._response)

    def _is_open_for_writing(self, descriptor: int) -> bool:
        """Another thread can falsify this, and the host may then not collect what it writes."""
        with suppress(OSError, ValueError, IndexError):
            flags = (self._guest / f"fdinfo/{descriptor & 0xFFFFFFFF}").read_text().split()[3]
            return int(flags, 8) & os.O_ACCMODE != os.O_RDONLY
        return True

    def _measure(self, *, for_a_call: bool) -> None:
        # The signal is repeated, because the host's SIGCONT may cancel it.
        self._signal(signal.SIGSTOP)
        while not self._is_stopped():
            time.sleep(_SECONDS_TO_STOP)
            self._signal(signal.SIGSTOP)
        self._touched[HOST_WROTE] = False
        try:
            self._quota.measure(for_a_call=for_a_call)
        except OSError as error:
            raise RuntimeError("the guest cannot be measured") from error
        self._signal(signal.SIGCONT)

    def _is_stopped(self) -> bool:
        threads = list((self._guest / "task").iterdir())
        try:
            states = {(each / "stat").read_bytes().rpartition(b") ")[2][:1] for each in threads}
        except (FileNotFoundError, ProcessLookupError):  # a thread has exited
            return False
        return states <= {b"T", b"t", b"Z"} and threads == list((self._guest / "task").iterdir())

    def _signal(self, number: int) -> None:
        libc.call("syscall", _PIDFD_SEND_SIGNAL, self._pidfd, number, 0, 0)

    def _is_within_limits(self) -> bool:
        """Check for the two ways in which native code can take more without a supervised call.

        It can make memory read-only after filling it, which the limit on data then leaves out. And
        it can fill the holes of sparse files through a shared mapping.
        """
        lines = (self._guest / "status").read_bytes().split(b"\n")
        sizes = [int(line.split()[1]) * KB for line in lines if line.startswith(_MEMORY_FIELDS)]
        # The sizes are missing if the main thread has exited, and left others running.
        if not sizes or (self._memory and sum(sizes) > self._memory):
            return False
        if self._has_mapped_a_file:
            self._measure(for_a_call=False)
            self._has_mapped_a_file = self._quota.has_mappings
            return not self._quota.is_exceeded
        return True
