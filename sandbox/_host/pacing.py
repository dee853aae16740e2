"""Holds the code in `_wire` to the host's rules on its event loop and its memory."""

import io
from collections.abc import Callable

from sandbox._host.buffers import copy_to_buffer
from sandbox._host.memory import MemoryAccount
from sandbox._host.slices import pause, pause_for
from sandbox._wire.pacing import Pacer, T


class HostPacer(Pacer):
    def __init__(self, memory: MemoryAccount | None = None) -> None:
        self._memory = memory

    def pause(self) -> None:
        pause()

    def run_native(self, function: Callable[[], T]) -> T:
        return pause_for(function)

    def reserve(self, size: int) -> None:
        if self._memory:
            self._memory.take(size)

    def make_room(self, buffer: io.BytesIO, size: int) -> io.BytesIO:
        return copy_to_buffer(buffer.getbuffer(), size)


SLICED = HostPacer()
"""For work whose memory is counted elsewhere, or is the host's own."""
