"""Waits for a guest's reply without the event loop, which takes longer than a quick guest does."""

import ctypes
import select
import socket
import struct
import sys
import time

_SECONDS = 0.0003
"""The longest that the event loop is held up."""
_MOST_SLEEPS = 255
_TIMEOUT = struct.pack("ll", 0, int(_SECONDS * 1e9))
# The timeout of Python's own `poll` is in whole milliseconds.
_ppoll = ctypes.CDLL(None).ppoll if sys.platform == "linux" else None


class QuickReplies:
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
        until = time.perf_counter() + _SECONDS
        while not self._poll.poll(0):
            if time.perf_counter() > until:
                self._sleeps = self._sleeps_left = min(2 * self._sleeps + 1, _MOST_SLEEPS)
                return False
        self._sleeps = 0
        return True

    def note(self, seconds: float) -> None:
        """Note how long the event loop has waited for a reply."""
        self.are_expected = seconds < _SECONDS
