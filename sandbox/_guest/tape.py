"""Records what a run reads from clocks and random sources, and plays it back in a replay.

A tape is a sequence of readings. Each is a letter for its kind and a 64-bit number, which for
random bytes is how many of them follow. Logs are stored, so every letter must keep its meaning.
"""

import os
import struct
import time
from collections.abc import Callable
from functools import partial
from itertools import chain, filterfalse, repeat
from operator import call, truediv
from typing import NoReturn

from sandbox._wire import bounds
from sandbox._wire.messages import Readings

_READING = struct.Struct("<cq")
_WALL, _MONOTONIC, _PROCESS_TIME, _THREAD_TIME, _OTHER_CLOCK = b"w", b"m", b"c", b"t", b"o"
_SLEEP, _RANDOM, _SEED, _PROCESS_ID = b"z", b"r", b"s", b"p"
_SEED_SIZE = 16
_READINGS_IN_A_BATCH = 1024


class Clock:
    """A clock that snippets read, often in loops. So most readings run no Python code.

    They are collected in a batch, which the tape ends before it records anything else.
    """

    def __init__(
        self, kind: bytes, source: Callable[[], int], read: Callable[["Clock"], int]
    ) -> None:
        self.kind = kind
        self.source = source
        self.offset = 0
        self.last = 0
        self.batch: list[int] = []
        self.steps: list[Callable[[], int]] = [partial(read, self)]
        """Each gives one reading, in a cycle. The first asks the tape, and the rest are a batch."""
        steps = chain.from_iterable(repeat(self.steps))
        readings = filterfalse(self.batch.append, map(call, steps))
        self.nanoseconds: Callable[[], int] = readings.__next__
        self.seconds: Callable[[], float] = map(truediv, readings, repeat(1e9)).__next__

    def now(self) -> int:
        return self.source() + self.offset

    def continue_from(self, reading: int) -> int:
        """Follow on from a reading that was played, whichever machine took it."""
        if self.kind != _WALL:
            self.last, self.offset = reading, reading - self.source()
        return reading


class Tape:
    """Every time is in nanoseconds. Between runs, readings are neither played nor recorded."""

    def __init__(self, give_up: Callable[[], NoReturn]) -> None:
        """`give_up` is called when a replay asks for a reading that the tape does not have next."""
        self._give_up = give_up
        # The Python interpreter replaces these functions with ones that use the tape.
        self._sleep, self._clock_ns = time.sleep, time.clock_gettime_ns
        self._urandom, self._getpid = os.urandom, os.getpid
        self.wall = Clock(_WALL, time.time_ns, self._read)
        self.monotonic = Clock(_MONOTONIC, time.monotonic_ns, self._read)
        self.process_time = Clock(_PROCESS_TIME, time.process_time_ns, self._read)
        self.thread_time = Clock(_THREAD_TIME, time.thread_time_ns, self._read)
        self._clocks = {
            time.CLOCK_REALTIME: self.wall,
            time.CLOCK_MONOTONIC: self.monotonic,
            time.CLOCK_PROCESS_CPUTIME_ID: self.process_time,
            time.CLOCK_THREAD_CPUTIME_ID: self.thread_time,
        }
        self._latest: Clock | None = None
        """The clock that gave the last reading, until a batch has to end. Only it can have one."""
        self._to_play = b""
        """This is emptied when its last reading has been played."""
        self._position = 0
        self._room = -1
        """How many more bytes this run may record. It is negative while nothing is recorded."""
        self._recorded: bytearray | None = bytearray()
        """What the host has not been sent. `None` stands for a run that cannot be replayed."""

    def begin_run(self, to_play: bytes) -> None:
        self._end_batch()
        self._to_play, self._position = to_play, 0
        self._room = bounds.TAPE_SIZE - len(to_play)

    def end_run(self) -> None:
        self._end_batch()
        self._room = -1
        if self._to_play:
            self._to_play, self._recorded = b"", None

    @property
    def is_playing(self) -> bool:
        return bool(self._to_play)

    def take_news(self) -> Readings | None:
        self._end_batch()
        if self._recorded is not None and not self._recorded:
            return None
        recorded, self._recorded = self._recorded, bytearray()
        return Readings(recorded)  # type: ignore[arg-type]

    def read_by_id(self, clock_id: int) -> int:
        """Read one of the system's clocks, such as `time.CLOCK_BOOTTIME`."""
        self._clock_ns(clock_id)  # this raises the error for a clock that does not exist
        if clock_id not in self._clocks:
            source = partial(self._clock_ns, clock_id)
            self._clocks[clock_id] = Clock(_OTHER_CLOCK, source, self._read)
        return self._clocks[clock_id].nanoseconds()

    def last_readings(self) -> list[int]:
        return [self.monotonic.last, self.process_time.last, self.thread_time.last]

    def never_go_below(self, readings: list[int]) -> None:
        """Keep the clocks from running backwards for variables that hold another guest's times."""
        self._end_batch()
        clocks = self.monotonic, self.process_time, self.thread_time
        for clock, reading in zip(clocks, readings, strict=True):
            clock.last, clock.offset = reading, max(reading - clock.source(), 0)

    def skip_time(self, seconds: float) -> None:
        self._end_batch()
        for clock in self._clocks.values():
            if clock.kind in (_MONOTONIC, _OTHER_CLOCK):
                clock.offset = max(clock.offset - int(seconds * 1e9), clock.last - clock.source())

    def sleep(self, seconds: float) -> None:
        """The end of a sleep is a reading too, which tells a replay that it need not wait."""
        clock = self.monotonic
        if self._to_play:
            clock.continue_from(self._play(_SLEEP))
        else:
            self._sleep(seconds)
            clock.last = self._record(_SLEEP, clock.now())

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
        self._end_batch()
        self._append(_READING.pack(kind, number) + data)
        return number

    def _read(self, clock: Clock) -> int:
        """Take a reading outside a batch. A clock that is read twice in a row begins one."""
        is_repeated = self._latest is clock
        self._end_batch()
        clock.batch.clear()
        if self._to_play:
            return clock.continue_from(self._play(clock.kind))
        self._latest = clock
        clock.last = now = clock.source() + clock.offset
        if is_repeated:
            clock.steps[1:] = [clock.now if clock.offset else clock.source] * _READINGS_IN_A_BATCH
        else:
            self._append(_READING.pack(clock.kind, now))
        return now

    def _end_batch(self) -> None:
        clock = self._latest
        if clock and len(clock.steps) > 1:
            batch = clock.batch[:]  # another thread may still add to the clock's own
            readings = bytearray(struct.pack("<" + "xq" * len(batch), *batch))
            readings[:: _READING.size] = clock.kind * len(batch)
            self._append(readings)
            clock.last = max([clock.last, *batch[-1:]])
            del clock.steps[1:]
        self._latest = None

    def _append(self, readings: bytes | bytearray) -> None:
        if self._room >= 0:
            self._room -= len(readings)
            if self._room < 0 or self._recorded is None:
                self._recorded = None
            else:
                self._recorded += readings
