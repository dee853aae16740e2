"""Rate limits. Their counters are in memory, or in a store that processes share."""

import bisect
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Protocol

from orchestrator._records.errors import CancelCall
from orchestrator._records.reason import Reason
from orchestrator._spec.budget import RateLimit

RUNNING = "max_running_agents"


class RateCounters(Protocol):
    async def take(self, limit: RateLimit, amounts: Mapping[str, int]) -> list[str]:
        """Add to all these counters, unless any is at its limit. Return the names of those."""

    def add(self, limit: RateLimit, counter: str, amount: int) -> None:
        """Record what has already happened. This does not block, and any thread may call it."""


def at_their_limit(
    limit: RateLimit, counters: Iterable[str], count: Callable[[str], int]
) -> list[str]:
    return [
        name
        for name in counters
        if (allowed := getattr(limit, name)) is not None and count(name) >= allowed
    ]


class RateLimiter:
    """Holds one run to its `RateLimit`. If the run has none, everything is admitted."""

    def __init__(self, counters: RateCounters, limit: RateLimit | None) -> None:
        self._counters = counters
        self.limit = limit

    async def admit_agent(self) -> None:
        await self._take({"max_agents": 1, RUNNING: 1, "max_tokens": 0})

    async def readmit_agent(self, *, regardless: bool) -> None:
        """Count a restored agent as running. With `regardless`, do so even past the limit."""
        if not regardless:
            await self._take({RUNNING: 1})
        elif self.limit:
            self._counters.add(self.limit, RUNNING, 1)

    async def admit_request(self) -> None:
        """Check that tokens are left. They are counted by `spend`, once their number is known."""
        await self._take({"max_tokens": 0})

    async def admit_snippet(self) -> None:
        await self._take({"max_evals": 1})

    def release_agent(self) -> None:
        if self.limit:
            self._counters.add(self.limit, RUNNING, -1)

    def spend(self, tokens: int) -> None:
        if self.limit:
            self._counters.add(self.limit, "max_tokens", tokens)

    async def _take(self, amounts: Mapping[str, int]) -> None:
        if self.limit and (violations := await self._counters.take(self.limit, amounts)):
            reached = ", ".join(f"{name} is {getattr(self.limit, name)}" for name in violations)
            message = (
                f"A rate limit was reached ({reached}, over {self.limit.window:g} s). "
                "Carry on with what you have."
            )
            raise CancelCall(Reason("rate_limited", message, violations=violations))


class _Series:
    """Amounts over time, kept as running totals so that any window's sum is one subtraction."""

    def __init__(self) -> None:
        self.longest_window = 0.0
        self._times: list[float] = []
        self._totals = [0]

    def add(self, now: float, amount: int) -> None:
        self._times.append(now)
        self._totals.append(self._totals[-1] + amount)

    def since(self, start: float) -> int:
        return self._totals[-1] - self._totals[bisect.bisect(self._times, start)]

    def prune(self, now: float) -> bool:
        """Forget the amounts that are older than every window, and say whether any are left."""
        old = bisect.bisect(self._times, now - self.longest_window)
        del self._times[:old], self._totals[:old]
        return bool(self._times)


class MemoryRateCounters:
    _PRUNE_EVERY = 60

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._series: dict[tuple[object, str], _Series] = {}
        self._running: dict[object, int] = {}
        self._pruned = time.monotonic()

    async def take(self, limit: RateLimit, amounts: Mapping[str, int]) -> list[str]:
        with self._lock:
            self._prune()
            violations = at_their_limit(limit, amounts, partial(self._count, limit))
            if not violations:
                for name, amount in amounts.items():
                    self.add(limit, name, amount)
            return violations

    def add(self, limit: RateLimit, counter: str, amount: int) -> None:
        with self._lock:
            if counter == RUNNING:
                if running := self._running.pop(limit.key, 0) + amount:
                    self._running[limit.key] = running
            elif amount:
                self._of(limit, counter).add(time.monotonic(), amount)

    def _prune(self) -> None:
        if (now := time.monotonic()) > self._pruned + self._PRUNE_EVERY:
            self._pruned = now
            self._series = {key: each for key, each in self._series.items() if each.prune(now)}

    def _count(self, limit: RateLimit, counter: str) -> int:
        if counter == RUNNING:
            return self._running.get(limit.key, 0)
        return self._of(limit, counter).since(time.monotonic() - limit.window)

    def _of(self, limit: RateLimit, counter: str) -> _Series:
        series = self._series.setdefault((limit.key, counter), _Series())
        series.longest_window = max(series.longest_window, limit.window)
        return series
