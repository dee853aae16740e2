"""The queues in which work waits for a `RateLimit` that has `on_exceeded="wait"`.

Only the counters decide what is admitted, so waiting cannot make a limit inexact. A queue orders
the waiters of one process, and lets only the first of them ask the counters again.
"""

import math
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import anyio

from orchestrator._limits.fair_semaphore import FairSemaphore
from orchestrator._records.errors import CancelCall, OrchestratorError
from orchestrator._records.reason import Reason
from orchestrator._records.trace import recording_wait
from orchestrator._spec.declarations.budget import RateLimit

RUNNING = "max_running_agents"
# Nothing tells this process when an agent stops in another one.
_SECONDS_BETWEEN_LOOKS = 0.1


class RateRefusal(NamedTuple):
    """Why the counters did not admit some work."""

    violations: list[str]
    seconds: float
    """How long it is until the window has room. It is 0 if only running agents are in the way."""

    def cancel(self, limit: RateLimit, why_not_wait: str = "") -> CancelCall:
        reached = ", ".join(f"{name} is {getattr(limit, name)}" for name in self.violations)
        message = (
            f"A rate limit was reached ({reached}, over {limit.window:,.12g} s){why_not_wait}. "
            "Carry on with what you have."
        )
        return CancelCall(Reason("rate_limited", message, violations=self.violations))


TryOnce: TypeAlias = Callable[[], Awaitable[RateRefusal | None]]
"""Asks the counters to admit some work. It gives `None` if they did."""


@dataclass
class QueuedWork:
    """A piece of work that may have to wait."""

    details: dict[str, Any]
    """Where its waits are recorded."""
    time_left: Callable[[], float]
    """Says how many seconds there are until its deadline."""
    timeout: float = math.inf
    """A bound on the wait, if the deadline does not cover it."""
    already_waited: float = 0
    callers: tuple[Hashable, ...] = ()
    """For an agent that is to start, the running agents above it in this process."""
    depth: int = 0
    """For an agent that is to start, how many agents are above it in any process."""


class RateQueues:
    """An orchestrator's queues. There is one for each limit and kind of work that has waiters."""

    def __init__(self) -> None:
        self._queues: dict[tuple[RateLimit, Hashable], _Queue] = {}
        self._closed = False

    async def admit(
        self, limit: RateLimit, kind: Hashable, run: str, waiter: QueuedWork, try_once: TryOnce
    ) -> None:
        """Return once `try_once` has admitted the work. Raise `CancelCall` if it cannot in time."""
        key = (limit, kind)
        if key not in self._queues:  # otherwise this would overtake those that wait
            if not (refusal := await try_once()):
                return
            self._queues.setdefault(key, _Queue(limit, refusal, closed=self._closed))
        queue = self._queues[key]
        try:
            await queue.wait(run, waiter, try_once)
        finally:
            if not queue.length:
                del self._queues[key]

    def wake(self, limit: RateLimit, kind: Hashable) -> None:
        """Have the first in a queue ask again now."""
        if queue := self._queues.get((limit, kind)):
            queue.wake()

    def close(self) -> None:
        self._closed = True
        for queue in self._queues.values():
            queue.close()


class _Queue:
    def __init__(self, limit: RateLimit, refusal: RateRefusal, *, closed: bool) -> None:
        self.length = 0
        self._limit = limit
        self._closed = closed
        self._front = FairSemaphore(1)
        self._blocked_agents: Counter[Hashable] = Counter()
        self._woken = anyio.Event()
        self._refusal = refusal
        self._room_at = -math.inf
        """The earliest time at which the window has room."""
        self._ask_at = -math.inf
        """When the counters are to be asked again, unless an agent stops before that."""
        self._note(refusal)

    async def wait(self, run: str, waiter: QueuedWork, try_once: TryOnce) -> None:
        patience = min(self._limit.max_wait or math.inf, waiter.timeout) - waiter.already_waited
        give_up_at = anyio.current_time() + patience
        with self._joined(waiter):
            self._refuse_if_deadlocked(waiter)
            self._refuse_if_too_late(waiter, give_up_at)
            with self._recording(waiter), anyio.CancelScope(deadline=give_up_at) as clock:
                await self._front.acquire(run)
            if clock.cancelled_caught:
                raise self._refusal.cancel(self._limit, ", and its turn did not come in time")
            try:
                await self._ask_until_admitted(waiter, try_once, give_up_at)
            finally:
                self._front.release()

    def wake(self) -> None:
        self._woken.set()

    def close(self) -> None:
        self._closed = True
        self.wake()

    async def _ask_until_admitted(
        self, waiter: QueuedWork, try_once: TryOnce, give_up_at: float
    ) -> None:
        while True:
            if not self._closed and self._ask_at > anyio.current_time():
                self._refuse_if_too_late(waiter, give_up_at)
                with (
                    self._recording(waiter),
                    anyio.CancelScope(deadline=min(self._ask_at, give_up_at)),
                ):
                    await self._woken.wait()
            if self._closed:
                raise OrchestratorError("the orchestrator was closed during a rate limit's wait")
            self._woken = anyio.Event()
            if not (refusal := await try_once()):
                self._room_at = self._ask_at = -math.inf  # there may be room for the next one too
                return
            self._note(refusal)

    def _note(self, refusal: RateRefusal) -> None:
        now = anyio.current_time()
        self._refusal = refusal
        self._room_at = now + refusal.seconds
        self._ask_at = now + (refusal.seconds or _SECONDS_BETWEEN_LOOKS)

    @contextmanager
    def _joined(self, waiter: QueuedWork) -> Iterator[None]:
        self.length += 1
        self._blocked_agents.update(waiter.callers)
        try:
            yield
        finally:
            self.length -= 1
            for caller in waiter.callers:
                self._blocked_agents[caller] -= 1
                if not self._blocked_agents[caller]:
                    del self._blocked_agents[caller]

    def _recording(self, waiter: QueuedWork) -> AbstractContextManager[None]:
        return recording_wait(waiter.details, self._refusal.violations[0])

    def _refuse_if_deadlocked(self, waiter: QueuedWork) -> None:
        allowed = self._limit.max_running_agents
        if allowed and max(len(self._blocked_agents), waiter.depth) >= allowed:
            why = ", and every running agent is waiting for a sub-agent to start"
            raise RateRefusal([RUNNING], 0).cancel(self._limit, why)

    def _refuse_if_too_late(self, waiter: QueuedWork, give_up_at: float) -> None:
        if self._room_at == math.inf:  # the limit is 0
            raise self._refusal.cancel(self._limit)
        now = anyio.current_time()
        seconds = max(self._room_at - now, 0)
        if seconds >= min(give_up_at - now, waiter.time_left()):
            when = f"is at least {seconds:.1f} s away, which is too late"
            why = f", and its turn {when if seconds else 'did not come in time'}"
            raise self._refusal.cancel(self._limit, why)
