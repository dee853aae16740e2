"""Records what a run reads from clocks and random sources, and plays it back in a replay.

A tape is a sequence of readings. Each is a letter for its kind and a 64-bit number, which for
random bytes is how many of them follow. Logs are stored, so every letter must keep its meaning.
"""

import os
import struct
import time
from collections.abc import Callable
from typing import NoReturn

from sandbox._wire import bounds
from sandbox._wire.messages import Readings

_READING = struct.Struct("<cq")
_WALL, _MONOTONIC, _PROCESS_TIME, _THREAD_TIME, _OTHER_CLOCK = b"w", b"m", b"c", b"t", b"o"
_SLEEP, _RANDOM, _SEED, _PROCESS_ID = b"z", b"r", b"s", b"p"
_SEED_SIZE = 16


class SteadyClock:
    """A clock that continues from the last reading that was played, whichever machine took it."""

    def __init__(self, kind: bytes, source: Callable[[], int]) -> None:
        self.kind = kind
        self.source = source
        self.offset = 0
        self.last = 0

    def continue_from(self, reading: int) -> None:
        self.last, self.offset = reading, reading - self.source()

    def skip(self, nanoseconds: int) -> None:
        self.offset = max(self.offset - nanoseconds, self.last - self.source())


class Tape:
    """Every time is in nanoseconds. Between runs, readings are neither played nor recorded."""

    def __init__(self, give_up: Callable[[], NoReturn]) -> None:
        """`give_up` is called when a replay asks for a reading that the tape does not have next."""
        self._give_up = give_up
        # The Python interpreter replaces these functions with ones that use the tape.
        self._time_ns, self._sleep, self._clock_ns = time.time_ns, time.sleep, time.clock_gettime_ns
        self._urandom, self._getpid = os.urandom, os.getpid
        self.monotonic = SteadyClock(_MONOTONIC, time.monotonic_ns)
        self.process_time = SteadyClock(_PROCESS_TIME, time.process_time_ns)
        self.thread_time = SteadyClock(_THREAD_TIME, time.thread_time_ns)
        self._clocks: dict[int, SteadyClock] = {
            time.CLOCK_MONOTONIC: self.monotonic,
            time.CLOCK_PROCESS_CPUTIME_ID: self.process_time,
            time.CLOCK_THREAD_CPUTIME_ID: self.thread_time,
        }
        self._to_play = b""
        """This is emptied when its last reading has been played."""
        self._position = 0
        self._room = -1
        """How many more bytes this run may record. It is negative while nothing is recorded."""
        self._recorded: bytearray | None = bytearray()
        """What the host has not been sent. `None` stands for a run that cannot be replayed."""
        self.has_news = False
        """Whether `take_news` has something for the host."""

    def begin_run(self, to_play: bytes) -> None:
        self._to_play, self._position = to_play, 0
        self._room = bounds.TAPE_SIZE - len(to_play)

    def end_run(self) -> None:
        self._room = -1
        if self._to_play:
            self._to_play = b""
            self._stop_recording()

    @property
    def is_playing(self) -> bool:
        return bool(self._to_play)

    def take_news(self) -> Readings:
        self.has_news = False
        recorded, self._recorded = self._recorded, bytearray()
        return Readings(None if recorded is None else bytes(recorded))

    def wall_time(self) -> int:
        return self._play(_WALL) if self._to_play else self._record(_WALL, self._time_ns())

    def read(self, clock: SteadyClock) -> int:
        if self._to_play:
            clock.continue_from(self._play(clock.kind))
            return clock.last
        clock.last = now = clock.source() + clock.offset
        return self._record(clock.kind, now)

    def reader_in_seconds(self, clock: SteadyClock | None) -> Callable[[], float]:
        """Return a function that reads a clock, or the wall's. Snippets call these in loops.

        So the reading that is recorded without incident, and the one that is not recorded, each
        take one Python call.
        """
        kind, source = (clock.kind, clock.source) if clock else (_WALL, self._time_ns)
        pack, size = _READING.pack, _READING.size

        def read() -> float:
            if self._to_play:
                return (self.read(clock) if clock else self.wall_time()) / 1e9
            now = source()
            if clock is not None:
                clock.last = now = now + clock.offset
            room = self._room
            if room >= size and self._recorded is not None:
                self._room = room - size
                self._recorded += pack(kind, now)
                self.has_news = True
            elif room >= 0:
                self._stop_recording()
            return now / 1e9

        return read

    def read_by_id(self, clock_id: int) -> int:
        """Read one of the system's clocks, such as `time.CLOCK_BOOTTIME`."""
        self._clock_ns(clock_id)  # this raises the error for a clock that does not exist
        if clock_id == time.CLOCK_REALTIME:
            return self.wall_time()
        if clock_id not in self._clocks:
            self._clocks[clock_id] = SteadyClock(_OTHER_CLOCK, lambda: self._clock_ns(clock_id))
        return self.read(self._clocks[clock_id])

    def last_readings(self) -> list[int]:
        return [self.monotonic.last, self.process_time.last, self.thread_time.last]

    def never_go_below(self, readings: list[int]) -> None:
        """Keep the clocks from running backwards for variables that hold another guest's times."""
        clocks = self.monotonic, self.process_time, self.thread_time
        for clock, reading in zip(clocks, readings, strict=True):
            clock.last, clock.offset = reading, max(reading - clock.source(), 0)

    def skip_time(self, seconds: float) -> None:
        for clock in self._clocks.values():
            if clock.kind in (_MONOTONIC, _OTHER_CLOCK):
                clock.skip(int(seconds * 1e9))

    def sleep(self, seconds: float) -> None:
        """The end of a sleep is a reading too, which tells a replay that it need not wait."""
        clock = self.monotonic
        if self._to_play:
            clock.continue_from(self._play(_SLEEP))
        else:
            self._sleep(seconds)
            clock.last = self._record(_SLEEP, clock.source() + clock.offset)

    def process_id(self) -> int:
        if self._to_play:
            return self._play(_PROCESS_ID)
        return self._record(_PROCESS_ID, self._getpid())

    def random_bytes(self, size: int) -> bytes:
        return self._bytes(_RANDOM, size)

    def seed(self, wanted: bool = True) -> bytes | None:
        """Return the seed with which a run begins. In a replay, the tape says if it has one."""
        if self._to_play:
            wanted = self._to_play.startswith(_SEED, self._position)
        return self._bytes(_SEED, _SEED_SIZE) if wanted else None

    def _bytes(self, kind: bytes, size: int) -> bytes:
        if not self._to_play:
            data = self._urandom(size)
            self._record(kind, size, data)
            return data
        tape, start = self._to_play, self._position + _READING.size
        if self._play(kind, size) != size:
            self._give_up()
        return tape[start : start + size]

    def _play(self, kind: bytes, extra: int = 0) -> int:
        end = self._position + _READING.size + extra
        if end > len(self._to_play) or not self._to_play.startswith(kind, self._position):
            self._give_up()
        number: int = _READING.unpack_from(self._to_play, self._position)[1]
        self._position = end
        if end == len(self._to_play):
            self._to_play = b""
        return number

    def _record(self, kind: bytes, number: int, data: bytes = b"") -> int:
        if self._room >= 0:
            self._room -= _READING.size + len(data)
            if self._room < 0 or self._recorded is None:
                self._stop_recording()
            else:
                self._recorded += _READING.pack(kind, number) + data
                self.has_news = True
        return number

    def _stop_recording(self) -> None:
        self._room, self._recorded, self.has_news = -1, None, True
