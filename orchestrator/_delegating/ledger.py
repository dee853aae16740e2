"""What has been spent against one budget."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import anyio

from orchestrator._definitions.budget import Budget
from orchestrator._definitions.errors import BudgetExceeded, Refusal
from orchestrator._definitions.reason import Reason
from orchestrator._definitions.usage import NOTHING, Usage

LIMITS = ("max_calls", "max_tokens", "max_cost", "max_duration")
# A sum of floats can land a hair under a limit that it has in fact reached.
_ROUNDING = 1e-12


class Spent(NamedTuple):
    """In the order of `LIMITS`."""

    calls: int = 0
    tokens: int = 0
    cost: float = 0.0
    seconds: float = 0.0


class Ledger:
    def __init__(self, budget: Budget, subject: str, key: str = "") -> None:
        self.budget = budget
        self.subject = subject
        self.key = key
        """The same in every process that spends against it."""
        self.elsewhere: Spent | None = None
        """What those others had spent when a journal last looked, or `None` if there are none."""
        self.calls = 0
        self.usage = NOTHING
        self._cost = 0.0
        self._seconds = 0.0
        self._as_of = 0.0
        self._head_start = 0.0
        self._running: set[anyio.CancelScope] = set()

    def charge(self, usage: Usage) -> None:
        self.usage += usage
        self._cost += usage.cost or 0

    @property
    def limited(self) -> bool:
        return any(getattr(self.budget, limit) is not None for limit in LIMITS)

    def share(self) -> None:
        """From now on, count what other processes spend too."""
        if self.limited:
            self.elsewhere = self.elsewhere or Spent()

    def take_over(self, seconds: float) -> None:
        """The one call that this is about to count and time began that long ago, elsewhere.

        It was counted there too, so the count here starts that much below zero.
        """
        self.calls -= self.elsewhere.calls if self.elsewhere else 0
        self._head_start = seconds

    def spent_here(self) -> Spent:
        seconds = self._seconds + len(self._running) * (anyio.current_time() - self._as_of)
        return Spent(self.calls, self.usage.tokens, self._cost, seconds)

    def used(self, limit: str) -> float:
        index = LIMITS.index(limit)
        return self.spent_here()[index] + (self.elsewhere[index] if self.elsewhere else 0)

    def left(self, limit: str) -> float | None:
        allowed: float | None = getattr(self.budget, limit)
        return None if allowed is None else max(allowed - self.used(limit), 0)

    def statement(self) -> list[dict[str, Any]]:
        """How much of each limit is used, for the trace."""
        return [
            {"subject": self.subject, "limit": limit, "used": self.used(limit), "allowed": allowed}
            for limit in LIMITS
            if (allowed := getattr(self.budget, limit)) is not None
        ]

    def check(self, *limits: str) -> None:
        for limit in limits:
            if (left := self.left(limit)) is not None and left < _ROUNDING:
                self._exhausted(limit)

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Time one call, and end it at its `timeout` or when `max_duration` is gone."""
        started = anyio.current_time() - self._head_start
        deadline = started + (self.budget.timeout or math.inf)
        with anyio.CancelScope() as drained, anyio.move_on_at(deadline) as slow:
            self._reschedule(self._running | {drained})
            try:
                yield
            finally:
                self._reschedule(self._running - {drained})
        if drained.cancelled_caught:
            self._seconds += self.left("max_duration") or 0
            self._exhausted("max_duration")
        if slow.cancelled_caught:
            message = (
                f"The call ran past its timeout of {self.budget.timeout:g} s, and was stopped."
            )
            self._refuse("timeout", message, "timeout", anyio.current_time() - started)

    @contextmanager
    def unhurried(self) -> Iterator[None]:
        """For a moment with no await in it, give each call the latest deadline it could come to."""
        if (left := self.left("max_duration")) is not None:
            for scope in self._running:
                scope.deadline = anyio.current_time() + left
        try:
            yield
        finally:
            self._reschedule(self._running)

    def _reschedule(self, running: set[anyio.CancelScope]) -> None:
        """Running calls drain the time together, so each start or end moves all their deadlines."""
        self._seconds, self._as_of = self.spent_here().seconds, anyio.current_time()
        self._running = running
        if (left := self.left("max_duration")) is not None:
            for scope in running:
                scope.deadline = self._as_of + left / len(running)

    def _exhausted(self, limit: str) -> NoReturn:
        used = self.used(limit)
        message = (
            f"The budget for {self.subject} is used up ({limit}: {round(used, 6):,.10g} of "
            f"{getattr(self.budget, limit):,.10g}). Do not try again: carry on with what you have."
        )
        self._refuse("budget_exceeded", message, limit, used)

    def _refuse(self, error: str, message: str, limit: str, used: float) -> NoReturn:
        reason = Reason(error, message, limit, getattr(self.budget, limit), used)
        raise BudgetExceeded(reason) if self.budget.on_exceeded == "raise" else Refusal(reason)


def least_left(ledgers: list[Ledger], limit: str) -> float | None:
    amounts = [left for ledger in ledgers if (left := ledger.left(limit)) is not None]
    return min(amounts, default=None)
