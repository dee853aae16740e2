"""Callbacks that are due at a time. Those with the same time are called in the order of adding."""

import heapq
import itertools
from collections.abc import Callable

_Callback = Callable[[], object]


class Timers:
    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._queue: list[tuple[float, int]] = []
        self._callbacks: dict[int, _Callback] = {}

    def __bool__(self) -> bool:
        return bool(self._callbacks)

    def add(self, when: float, callback: _Callback) -> int:
        if when != when:
            raise ValueError("Invalid delay: NaN (not a number)")
        number = next(self._numbers)
        heapq.heappush(self._queue, (float(when), number))
        self._callbacks[number] = callback
        return number

    def cancel(self, number: int) -> None:
        self._callbacks.pop(number, None)
        if len(self._queue) > 2 * len(self._callbacks) + 100:
            self._queue = sorted(entry for entry in self._queue if entry[1] in self._callbacks)

    def earliest(self) -> float:
        while self._queue[0][1] not in self._callbacks:
            heapq.heappop(self._queue)
        return self._queue[0][0]

    def fire(self, now: float) -> None:
        while self and self.earliest() <= now:
            self._callbacks.pop(heapq.heappop(self._queue)[1])()

    def clear(self) -> None:
        self._queue.clear()
        self._callbacks.clear()
