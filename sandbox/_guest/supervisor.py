"""The parent of a guest that has a working folder, which enforces what the kernel has no limit for.

An unprivileged process cannot limit the size of a folder or the number of its own threads. So the
seccomp filter makes each call that could add to either wait until the supervisor has agreed to it.
A supervisor runs no code of a snippet, and serves one guest, so it can delay no other.
"""

import fcntl
import os
import select
import signal
import socket
import struct
import time
from contextlib import suppress
from pathlib import Path

from sandbox._guest import libc, seccomp
from sandbox._guest.quota import Call, Quota
from sandbox._wire.bounds import KB

_NOTIFICATION = struct.Struct("=QIIiIQ6Q")
_RESPONSE = struct.Struct("=QqiI")
_RECEIVE, _SEND, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082104
_CONTINUE = 1
_WAKE_ON_THE_SAME_CPU = 1
_PIDFD_OPEN = 434
_MEMORY_FIELDS = (b"RssAnon:", b"VmSwap:", b"VmPTE:")
_SECONDS_BETWEEN_CHECKS = 0.05
_SECONDS_TO_STOP = 0.0001


class Supervisor:
    def __init__(self, guest: int, folder: int, disk: int, memory: int) -> None:
        """`memory` is the most that the guest may have written to, or 0 for no limit."""
        self._guest = guest
        self._memory = memory
        self._quota = Quota(guest, folder, disk)
        self._names = {seccomp.number_of(name): name for name in seccomp.SUPERVISED}
        self._has_mapped_a_file = False

    def serve(self, handover: socket.socket) -> None:
        """Answer the guest's calls until it is gone. If anything goes wrong, kill it."""
        try:
            with handover:
                [listener] = socket.recv_fds(handover, 1, 1)[1]
            with suppress(OSError):  # this only saves time, from Linux 6.6 on
                fcntl.ioctl(listener, _SET_FLAGS, _WAKE_ON_THE_SAME_CPU)
            self._watch(listener)
            os.kill(self._guest, signal.SIGKILL)
        except ValueError:  # there is no listener, and the guest is telling the host why
            pass
        except BaseException:
            os.kill(self._guest, signal.SIGKILL)
        finally:
            with suppress(OSError):
                os.waitpid(self._guest, 0)

    def _watch(self, listener: int) -> None:
        poll = select.poll()
        poll.register(listener, select.POLLIN)
        poll.register(_exit_of(self._guest), select.POLLIN)
        while self._is_within_limits():
            next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS
            while (wait := next_check - time.monotonic()) > 0:
                for event in poll.poll(wait * 1000):
                    if event != (listener, select.POLLIN):
                        return
                    with suppress(FileNotFoundError, InterruptedError):  # a signal withdrew it
                        self._answer(listener)

    def _answer(self, listener: int) -> None:
        notification = bytearray(_NOTIFICATION.size)
        fcntl.ioctl(listener, _RECEIVE, notification)
        key, thread, _, number, _, _, *args = _NOTIFICATION.unpack(notification)
        call = Call(self._names[number], thread, args)
        self._has_mapped_a_file |= call.name == "mmap"
        error = self._quota.decide(call)
        if error is None:
            # Stopping the guest withdraws the call, and the kernel makes it again afterwards.
            self._measure(for_a_call=True)
        else:
            fcntl.ioctl(listener, _SEND, _RESPONSE.pack(key, 0, -error, 0 if error else _CONTINUE))

    def _measure(self, *, for_a_call: bool) -> None:
        stopped_or_dead = os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT
        os.kill(self._guest, signal.SIGSTOP)
        # The host's SIGCONT may cancel the signal before it has taken effect.
        while not os.waitid(os.P_PID, self._guest, stopped_or_dead):
            time.sleep(_SECONDS_TO_STOP)
            os.kill(self._guest, signal.SIGSTOP)
        try:
            self._quota.measure(for_a_call=for_a_call)
        except OSError as error:
            raise RuntimeError("the guest cannot be measured") from error
        os.kill(self._guest, signal.SIGCONT)

    def _is_within_limits(self) -> bool:
        """Check for the two ways in which native code can take more without a supervised call.

        It can make memory read-only after filling it, which the limit on data then leaves out. And
        it can fill the holes of sparse files through a shared mapping.
        """
        lines = Path(f"/proc/{self._guest}/status").read_bytes().split(b"\n")
        sizes = [int(line.split()[1]) * KB for line in lines if line.startswith(_MEMORY_FIELDS)]
        # The sizes are missing if the main thread has exited, and left others running.
        if not sizes or (self._memory and sum(sizes) > self._memory):
            return False
        if self._has_mapped_a_file:
            self._measure(for_a_call=False)
            return not self._quota.is_exceeded
        return True


def _exit_of(process: int) -> int:
    """Return a descriptor that becomes readable when a process exits."""
    return libc.call("syscall", _PIDFD_OPEN, process, 0)
