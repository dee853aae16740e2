"""What has been spent against one budget."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import anyio

from orchestrator._definitions.budget import Budget
from orchestrator._definitions.errors import BudgetExceeded, Refusal
from orchestrator._definitions.reason import Reason
from orchestrator._definitions.usage import NOTHING, Usage

LIMITS = ("max_calls", "max_tokens", "max_cost", "max_duration")
# A sum of floats can land a hair under a limit that it has in fact reached.
_ROUNDING = 1e-12


class Ledger:
    def __init__(self, budget: Budget, subject: str) -> None:
        self.budget = budget
        self.calls = 0
        self.usage = NOTHING
        self._subject = subject
        self._cost = 0.0
        self._seconds = 0.0
        self._as_of = 0.0
        self._running: set[anyio.CancelScope] = set()

    def charge(self, usage: Usage) -> None:
        self.usage += usage
        self._cost += usage.cost or 0

    def used(self, limit: str) -> float:
        if limit == "max_duration":
            return self._seconds + len(self._running) * (anyio.current_time() - self._as_of)
        return {"max_calls": self.calls, "max_tokens": self.usage.tokens}.get(limit, self._cost)

    def left(self, limit: str) -> float | None:
        allowed: float | None = getattr(self.budget, limit)
        return None if allowed is None else max(allowed - self.used(limit), 0)

    def statement(self) -> list[dict[str, Any]]:
        """How much of each limit is used, for the trace."""
        return [
            {"subject": self._subject, "limit": limit, "used": self.used(limit), "allowed": allowed}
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
        started = anyio.current_time()
        with anyio.CancelScope() as drained, anyio.move_on_after(self.budget.timeout) as slow:
            self._reschedule(self._running | {drained})
            try:
                yield
            finally:
                self._reschedule(self._running - {drained})
        if drained.cancelled_caught:
            self._seconds = max(self._seconds, self.budget.max_duration or 0)
            self._exhausted("max_duration")
        if slow.cancelled_caught:
            message = (
                f"The call ran past its timeout of {self.budget.timeout:g} s, and was stopped."
            )
            self._refuse("timeout", message, "timeout", anyio.current_time() - started)

    def _reschedule(self, running: set[anyio.CancelScope]) -> None:
        """Running calls drain the time together, so each start or end moves all their deadlines."""
        self._seconds, self._as_of = self.used("max_duration"), anyio.current_time()
        self._running = running
        if (left := self.left("max_duration")) is not None:
            for scope in running:
                scope.deadline = self._as_of + left / len(running)

    def _exhausted(self, limit: str) -> NoReturn:
        used = self.used(limit)
        message = (
            f"The budget for {self._subject} is used up ({limit}: {round(used, 6):,.10g} of "
            f"{getattr(self.budget, limit):,.10g}). Do not try again: carry on with what you have."
        )
        self._refuse("budget_exceeded", message, limit, used)

    def _refuse(self, error: str, message: str, limit: str, used: float) -> NoReturn:
        reason = Reason(error, message, limit, getattr(self.budget, limit), used)
        raise BudgetExceeded(reason) if self.budget.on_exceeded == "raise" else Refusal(reason)


def least_left(ledgers: list[Ledger], limit: str) -> float | None:
    amounts = [left for ledger in ledgers if (left := ledger.left(limit)) is not None]
    return min(amounts, default=None)
