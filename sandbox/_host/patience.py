"""How long the host waits for a guest that is saving or restoring its variables.

That is not a snippet's work, so no run's timeout covers it. The limit is on CPU time, because a
healthy guest on a busy machine must not be given up.
"""

import time

import anyio

from sandbox._host.frames import GuestLost
from sandbox._host.inbox import Received
from sandbox._host.memory import MemoryAccount
from sandbox._host.process import GuestProcess
from sandbox._wire.bounds import MB

_CPU_TIME = 10
_CPU_TIME_PER_BYTE = 1 / (10 * MB)
_SECONDS_WITHOUT_WORK = 10
_SECONDS_IN_ALL = 120
_SECONDS_BETWEEN_CHECKS = 0.5


class Patience:
    def __init__(self, process: GuestProcess) -> None:
        self._process = process
        self._cpu_time = process.meter.total_cpu_time()
        self._cpu_limit = self._cpu_time + _CPU_TIME
        self._started = self._last_worked = time.monotonic()

    def allow_for(self, size: int) -> None:
        self._cpu_limit += _CPU_TIME_PER_BYTE * size

    async def receive(self, memory: MemoryAccount) -> Received:
        """Return the guest's next message, or raise `GuestLost`."""
        while True:
            self._check()
            with anyio.move_on_after(_SECONDS_BETWEEN_CHECKS):
                return await self._process.receive(memory)

    def _check(self) -> None:
        now, cpu_time = time.monotonic(), self._process.meter.total_cpu_time()
        if cpu_time > self._cpu_time:
            self._cpu_time, self._last_worked = cpu_time, now
        is_late = now > min(
            self._last_worked + _SECONDS_WITHOUT_WORK, self._started + _SECONDS_IN_ALL
        )
        if is_late or cpu_time > self._cpu_limit:
            raise GuestLost("the sandbox's process took too long over its variables")
