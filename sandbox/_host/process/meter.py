"""Measures a run's time and memory from outside its guest, and enforces its limits on time."""

import io
import math
import re
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from sandbox._host.base.errors import SandboxUnavailable
from sandbox._host.base.per_process import PerProcess
from sandbox._host.process.connection import Connection
from sandbox._wire.bounds import KB

_LINUX = sys.platform == "linux"
_SIZES = re.compile(rb"^Vm(?:HWM|RSS):\s*(\d+)", re.MULTILINE)
_OWN_SIZES = re.compile(rb"^(?:Private_Dirty|SwapPss|VmPTE):\s*(\d+)", re.MULTILINE)
_USUAL_SIZE = 8192 * KB
"""What a guest is taken to hold, on a system that does not say."""
_RESET_PEAK = b"5"
# Reading /proc would add a quarter to a trivial run. A process needs CPU time to touch memory, so
# its size is read again only when it has used this much.
_CPU_BETWEEN_MEMORY_READINGS = 0.001
_CPU_BETWEEN_MEMORY_SAMPLES = 0.01
_SECONDS_BETWEEN_SAMPLES = 0.01
_SHARE_OF_A_CORE_FOR_SAMPLING = 0.02
_IDLE_SAMPLES_BEFORE_SLEEPING = 50


class ProcessMeter:
    """Holds the figures of one guest's current or last run. Only Linux gives CPU and memory."""

    def __init__(self, guest: Connection) -> None:
        self.cpu_time = 0.0
        self.peak_memory = 0
        self.duration = 0.0
        self._guest = guest
        self._is_readable = _LINUX
        self._lock = threading.Lock()
        self._sampler: _Sampler | None = None
        """Is set while a run is being measured."""
        self.is_past_deadline = False
        """Whether the guest has been killed here, because its run was past its deadline."""
        self._cpu_limit = self._seconds = math.inf
        self._started_at = 0.0
        self._cpu = self._cpu_at_start = 0.0
        self._cpu_at_memory_reading = -math.inf
        self._resident = self._high_water_mark = 0

    @property
    def is_past_cpu_limit(self) -> bool:
        return self.cpu_time > self._cpu_limit

    def start(self, cpu_limit: float | None, seconds: float = math.inf) -> None:
        sampler = _sampler.get()
        self._read(_CPU_BETWEEN_MEMORY_READINGS)
        if self._high_water_mark > self._resident:
            with suppress(OSError):
                Path(f"/proc/{self._guest.pid}/clear_refs").write_bytes(_RESET_PEAK)
                self._read(0)  # the last reading may have come while memory was being freed
        self._cpu_at_start, self._cpu_limit = self._cpu, cpu_limit or math.inf
        self.cpu_time, self.peak_memory = 0.0, self._high_water_mark
        self._started_at, self._seconds, self._sampler = time.perf_counter(), seconds, sampler
        sampler.add(self)

    @property
    def time_left(self) -> float:
        return self._started_at + self._seconds - time.perf_counter()

    def set_time_left(self, seconds: float) -> None:
        self._seconds = time.perf_counter() - self._started_at + seconds

    def stop(self) -> None:
        """Take the last reading. Call it before a kill, as a dead process cannot be read."""
        if sampler := self._sampler:
            sampler.meters.discard(self)
            if self._guest.pid is None:  # in a forked host, the lock's holder may not exist
                self._lock = threading.Lock()
            with self._lock:
                self._sampler = None
                self._read(_CPU_BETWEEN_MEMORY_READINGS)
            self.duration = time.perf_counter() - self._started_at

    def total_cpu_time(self) -> float:
        """Return what the guest has used since it started. The last run's figures stay."""
        with suppress(OSError):
            if self._is_readable and (pid := self._guest.pid):
                return _cpu_time_of(pid)
        return self._cpu

    def own_memory(self) -> int:
        """Return the bytes that ending the guest would free. It shares the rest with its server."""
        with suppress(OSError):
            files = (Path(f"/proc/{self._guest.pid}", name) for name in ("smaps_rollup", "status"))
            return KB * sum(map(int, _OWN_SIZES.findall(b"".join(map(Path.read_bytes, files)))))
        return self._resident or _USUAL_SIZE

    def sample(self) -> None:
        """Keep the figures recent in case the guest dies, and kill it if it is past a limit."""
        with self._lock:
            if self._sampler:
                self._read(_CPU_BETWEEN_MEMORY_SAMPLES)
                self.is_past_deadline = self.time_left < 0
                if self.is_past_cpu_limit or self.is_past_deadline:
                    self._read(0)
                    self._guest.kill()

    def _read(self, cpu_between_memory_readings: float) -> None:
        if not (self._is_readable and (pid := self._guest.pid)):
            return
        try:
            self._cpu = _cpu_time_of(pid)
        except OSError:
            self._is_readable = False  # the process is gone, and another may get its id
            return
        self.cpu_time = self._cpu - self._cpu_at_start
        if self._cpu - self._cpu_at_memory_reading >= cpu_between_memory_readings:
            self._read_memory(pid)

    def _read_memory(self, pid: int) -> None:
        with suppress(OSError):  # if the host is short of descriptors, the last reading stands
            with io.FileIO(f"/proc/{pid}/status") as status:
                sizes = [int(size) * KB for size in _SIZES.findall(status.read(4 * KB))]
            if sizes:  # a process that is exiting has none
                self._high_water_mark, self._resident = max(sizes), min(sizes)
                self.peak_memory = max(self.peak_memory, self._high_water_mark)
                self._cpu_at_memory_reading = self._cpu


def _cpu_time_of(pid: int) -> float:
    # This is the id that clock_getcpuclockid(3) gives. It covers all of the threads.
    return time.clock_gettime(~pid << 3 | 2)


class _Sampler:
    """A thread that samples every run that is under way.

    A task for each run would cost a trivial run more than its measurements do, and could not stop
    a guest while the event loop is busy.
    """

    def __init__(self) -> None:
        self.meters: set[ProcessMeter] = set()
        self._has_work = threading.Event()
        try:
            threading.Thread(target=self._run, name="sandbox-meter", daemon=True).start()
        except RuntimeError as error:
            raise SandboxUnavailable(f"cannot start a thread: {error}") from error

    def add(self, meter: ProcessMeter) -> None:
        self.meters.add(meter)
        if not self._has_work.is_set():
            self._has_work.set()

    def _run(self) -> None:
        while True:
            if not self.meters:
                self._has_work.wait()
            idle, cost = 0, 0.0
            while idle < _IDLE_SAMPLES_BEFORE_SLEEPING:
                time.sleep(max(_SECONDS_BETWEEN_SAMPLES, cost / _SHARE_OF_A_CORE_FOR_SAMPLING))
                idle = 0 if self.meters else idle + 1
                cost = self._sample_all()
            self._has_work.clear()

    def _sample_all(self) -> float:
        """Sample each run, and return the CPU time that this took."""
        started = time.thread_time()
        for meter in self.meters.copy():
            with suppress(OSError, ValueError):  # its socket has just been closed
                meter.sample()
        return time.thread_time() - started


_sampler = PerProcess(_Sampler)
