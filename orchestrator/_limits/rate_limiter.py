"""Rate limits. Their counters are in memory, or in a store that processes share."""

import bisect
import math
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from typing import Protocol

from orchestrator._limits.rate_queues import RUNNING, QueuedWork, RateQueues, RateRefusal, TryOnce
from orchestrator._records.trace import Node, Usage, add_wait
from orchestrator._spec.declarations.budget import RateLimit

_SPENDING = {"max_tokens": 0, "max_cost": 0}
_NEW_AGENT = {"max_agents": 1, RUNNING: 1, **_SPENDING}
_RESTORED_AGENT = {RUNNING: 1}
_SHORTEST_WAIT = 0.001
# Cost is counted in whole units, so that running totals stay exact. A store keeps them in 64 bits.
_UNITS_PER_DOLLAR = 10**9
_MOST_DOLLARS = 10**8


class RateCounters(Protocol):
    async def take(self, limit: RateLimit, amounts: Mapping[str, int]) -> RateRefusal | None:
        """Add to all these counters and return `None`, unless any is at its limit."""

    def add(self, limit: RateLimit, amounts: Mapping[str, int]) -> None:
        """Record what has already happened. This does not block, and any thread may call it."""


class TracedWork(Protocol):
    """The parts of a `Scope` that a wait needs."""

    node: Node

    def most_time_left(self) -> float: ...


def refusal_by(
    limit: RateLimit,
    counters: Iterable[str],
    count: Callable[[str], int],
    seconds_until_below: Callable[[str, int], float],
) -> RateRefusal | None:
    """Say which of these counters are at their limits, and for how long, if any are."""
    violations, seconds = [], 0.0
    for name in counters:
        if (allowed := getattr(limit, name)) is None:
            continue
        allowed = _units(allowed) if name == "max_cost" else allowed
        if count(name) >= allowed:
            violations.append(name)
            if not allowed:
                seconds = math.inf
            elif name != RUNNING:
                seconds = max(seconds, seconds_until_below(name, allowed), _SHORTEST_WAIT)
    return RateRefusal(violations, seconds) if violations else None


def _units(dollars: float) -> int:
    return round(min(dollars, _MOST_DOLLARS) * _UNITS_PER_DOLLAR)


class RateLimiter:
    """Holds one run to its `RateLimit`. If the run has none, everything is admitted."""

    def __init__(
        self, counters: RateCounters, queues: RateQueues, limit: RateLimit | None, run: str
    ) -> None:
        self._counters = counters
        self._queues = queues
        self._run = run
        self.limit = limit
        self.waits = bool(limit and limit.on_exceeded == "wait")
        self.caps_cost = bool(limit and limit.max_cost is not None)
        self._last_wait_to_start = ("", 0.0)
        """The limit that an agent of this run last waited for, and when that wait ended."""

    async def admit(self, kind: Hashable, waiter: QueuedWork | None, try_once: TryOnce) -> None:
        """Return once `try_once` has admitted some work, or raise `CancelCall`.

        Work of one `kind` waits in one queue. Work that has no `waiter` never waits.
        """
        if self.limit and self.waits and waiter:
            await self._queues.admit(self.limit, kind, self._run, waiter, try_once)
        elif refusal := await try_once():
            assert self.limit
            raise refusal.cancel(self.limit)

    async def admit_agent(self, waiter: QueuedWork | None, called_at: float = math.inf) -> None:
        """Count a new agent. `called_at` is when its call was made, in seconds since the epoch."""
        # A caller's calls are admitted one at a time, so this one may have stood behind a waiter.
        name, ended = self._last_wait_to_start
        if waiter and called_at < ended:
            waiter.already_waited = ended - called_at
            add_wait(waiter.details, name, called_at, waiter.already_waited)
        try:
            await self._admit_amounts(_NEW_AGENT, waiter)
        finally:
            if waiter and called_at < math.inf and (waits := waiter.details.get("waits")):
                self._last_wait_to_start = (waits[-1]["limit"], time.time())

    async def readmit_agent(self, waiter: QueuedWork | None, *, regardless: bool) -> None:
        """Count a restored agent as running. With `regardless`, do so even past the limit."""
        if not regardless:
            await self._admit_amounts(_RESTORED_AGENT, waiter)
        elif self.limit:
            self._counters.add(self.limit, {RUNNING: 1})

    async def admit_snippet(self, snippet: TracedWork) -> None:
        waiter = QueuedWork(snippet.node.details, snippet.most_time_left)
        await self._admit_amounts({"max_evals": 1}, waiter)

    async def try_spending(self, requests: int) -> RateRefusal | None:
        """Count requests, if tokens and money are left. `spend` counts those, once known."""
        return await self._take(_SPENDING | ({"max_requests": requests} if requests else {}))

    def release_agent(self) -> None:
        if self.limit:
            self._counters.add(self.limit, {RUNNING: -1})
            for amounts in (_NEW_AGENT, _RESTORED_AGENT) if self.waits else ():
                self._queues.wake(self.limit, tuple(amounts))

    def spend(self, usage: Usage) -> None:
        if self.limit:
            spent = {"max_tokens": usage.tokens, "max_cost": _units(usage.cost or 0)}
            self._counters.add(self.limit, spent)

    async def _admit_amounts(self, amounts: Mapping[str, int], waiter: QueuedWork | None) -> None:
        await self.admit(tuple(amounts), waiter, partial(self._take, amounts))

    async def _take(self, amounts: Mapping[str, int]) -> RateRefusal | None:
        return await self._counters.take(self.limit, amounts) if self.limit else None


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

    def last_to_expire(self, allowed: int) -> float:
        """Return the time of the amount that must leave a window for its sum to be under this."""
        return self._times[bisect.bisect(self._totals, self._totals[-1] - allowed) - 1]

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

    async def take(self, limit: RateLimit, amounts: Mapping[str, int]) -> RateRefusal | None:
        with self._lock:
            self._prune()
            count, seconds = partial(self._count, limit), partial(self._seconds_until_below, limit)
            if not (refusal := refusal_by(limit, amounts, count, seconds)):
                self.add(limit, amounts)
            return refusal

    def add(self, limit: RateLimit, amounts: Mapping[str, int]) -> None:
        with self._lock:
            for counter, amount in amounts.items():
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

    def _seconds_until_below(self, limit: RateLimit, counter: str, allowed: int) -> float:
        return self._of(limit, counter).last_to_expire(allowed) + limit.window - time.monotonic()

    def _of(self, limit: RateLimit, counter: str) -> _Series:
        series = self._series.setdefault((limit.key, counter), _Series())
        series.longest_window = max(series.longest_window, limit.window)
        return series
