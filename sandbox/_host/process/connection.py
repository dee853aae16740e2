"""What the host shares with one guest, and the signals that it sends to that guest."""

import ctypes
import os
import select
import signal
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress

from sandbox._wire.output import SHARED_SIZE, OutputTail

_IDLE_SECONDS_BEFORE_STOPPING = 1
_SECONDS_TO_SPIN = 0.0003
"""The longest that the event loop is held up."""
_MOST_SLEEPS = 255
_TIMEOUT = struct.pack("ll", 0, int(_SECONDS_TO_SPIN * 1e9))
# The timeout of Python's own `poll` is in whole milliseconds.
_ppoll = ctypes.CDLL(None).ppoll if sys.platform == "linux" else None


class Connection:
    """The host's ends of a guest's socket and output buffer. Any thread may signal the guest."""

    def __init__(
        self, ours: socket.socket, tail: OutputTail, on_close: Callable[["Connection"], None]
    ) -> None:
        self.socket = ours
        self.tail = tail
        self.pid: int | None = None
        """Is set when the guest has said that it is ready."""
        self._on_close = on_close
        self._idle_since: float | None = None
        self._is_stopped = False
        # It is reentrant because the garbage collector can call `close` at any point.
        self._lock = threading.RLock()

    def poll(self) -> int:
        """Return the socket's events. There are none until the guest has spoken or died."""
        poll = select.poll()
        poll.register(self.socket, select.POLLIN)
        return sum(events for _, events in poll.poll(0))

    def mark_busy(self) -> None:
        with self._lock:
            self._idle_since = None
            if self._is_stopped:
                self._is_stopped = False
                self._signal(signal.SIGCONT)

    def mark_idle(self) -> None:
        self._idle_since = time.monotonic()

    def stop_if_idle(self) -> None:
        """Stop an idle guest from using the CPU, as one that has escaped its language could.

        A guest that is still saving a large snapshot resumes that when it is next needed.
        """
        with self._lock:
            since = self._idle_since
            if since is not None and time.monotonic() > since + _IDLE_SECONDS_BEFORE_STOPPING:
                self.stop()

    def stop(self) -> None:
        with self._lock:
            self._idle_since, self._is_stopped = None, True
            self._signal(signal.SIGSTOP)

    def kill(self) -> None:
        with self._lock:
            self._signal(signal.SIGKILL)  # a snippet can catch anything gentler
            self.pid = None

    def close(self) -> None:
        with self._lock:
            self.kill()
            self.socket.close()
        self._on_close(self)

    @staticmethod
    def disown_all(connections: Collection["Connection"]) -> None:
        """In a forked copy of the host, make each of the parent's guests look as if it had died."""
        unshared = OutputTail(memoryview(bytearray(SHARED_SIZE)))
        for each in connections:
            each.pid, each.tail, each._lock = None, unshared, threading.RLock()
        still_open = [each.socket for each in connections if each.socket.fileno() >= 0]
        try:
            hung_up, peer = socket.socketpair()
        except OSError:
            for inherited in still_open:
                inherited.close()
            return
        with hung_up, peer:
            hung_up.setblocking(False)
            for inherited in still_open:
                os.dup2(hung_up.fileno(), inherited.fileno(), inheritable=False)

    def _signal(self, number: int) -> None:
        # A guest cannot close its socket, so while the socket is open, the process id cannot have
        # been reused by another process.
        if self.pid and not self.poll() & select.POLLHUP:
            with suppress(ProcessLookupError):
                # A guest that has a supervisor leads a process group of the two.
                send = os.killpg if os.getpgid(self.pid) == self.pid else os.kill
                send(self.pid, number)


class QuickReplies:
    """Waits for a reply without the event loop, which takes longer than a quick guest does."""

    def __init__(self, connection: socket.socket, poll: select.poll) -> None:
        self.are_expected = False
        """Whether the guest's last reply came quickly."""
        self._poll = poll
        self._request = ctypes.create_string_buffer(
            struct.pack("ihh", connection.fileno(), select.POLLIN, 0)
        )
        self._sleeps = self._sleeps_left = 0

    def wait(self) -> bool:
        """Wait for a moment, and say whether the socket has become readable.

        Spinning saves the time that it takes to wake up. But a guest that shares the host's core
        cannot run meanwhile, so the more often spinning fails in a row, the more waits sleep.
        """
        if self._sleeps_left and _ppoll:
            self._sleeps_left -= 1
            return bool(_ppoll(self._request, 1, _TIMEOUT, None) > 0)
        until = time.perf_counter() + _SECONDS_TO_SPIN
        while not self._poll.poll(0):
            if time.perf_counter() > until:
                self._sleeps = self._sleeps_left = min(2 * self._sleeps + 1, _MOST_SLEEPS)
                return False
        self._sleeps = 0
        return True

    def note(self, seconds: float) -> None:
        """Note how long the event loop has waited for a reply."""
        self.are_expected = seconds < _SECONDS_TO_SPIN
