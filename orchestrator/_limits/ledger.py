"""Checks spending against a budget."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, NoReturn, TypeAlias

import anyio

from orchestrator._records.errors import BudgetExceeded, CancelCall
from orchestrator._records.reason import Reason
from orchestrator._records.trace import NO_USAGE, Usage
from orchestrator._spec.declarations.budget import Budget

Hold: TypeAlias = Callable[[anyio.CancelScope], AbstractContextManager[None]]
"""Keeps a timeout's clock from running while a paused tree is being resumed."""
LIMITS = ("max_calls", "max_tokens", "max_cost", "max_duration")
# A sum of floats can land a hair under a limit that it has in fact reached.
_ROUNDING = 1e-12


class Spent(NamedTuple):
    """What has been spent, with one field for each of `LIMITS`, in that order."""

    calls: int = 0
    tokens: int = 0
    cost: float = 0.0
    seconds: float = 0.0


class Ledger:
    """Records what has been spent against one budget, and refuses more once it is used up."""

    def __init__(self, budget: Budget, subject: str, key: str = "") -> None:
        self.budget = budget
        self.subject = subject
        """What the budget is for, as messages name it."""
        self.key = key
        """An id that is the same in every process that spends against this budget."""
        self.elsewhere: Spent | None = None
        """What other processes had spent at the last look, or `None` if it is not shared."""
        self.calls = 0
        self.usage = NO_USAGE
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
        """Prepare for a call that began `seconds` ago in another process, and resumes in this one.

        The other process has counted that call already, and this one is about to count it again.
        So the count here starts below zero.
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

    def summary(self) -> list[dict[str, Any]]:
        """Say how much of each limit is used, for the trace."""
        return [
            {"subject": self.subject, "limit": limit, "used": self.used(limit), "allowed": allowed}
            for limit in LIMITS
            if (allowed := getattr(self.budget, limit)) is not None
        ]

    def check(self, *limits: str) -> None:
        """Cancel the call, or raise `BudgetExceeded`, if any of these limits is used up."""
        for limit in limits:
            if (left := self.left(limit)) is not None and left < _ROUNDING:
                self._exhausted(limit)
            if limit == "max_cost" and left is not None and self.usage.cost is None:
                message = (
                    f"The budget for {self.subject} has a max_cost, and something that it paid for "
                    "had no known price. Do not try again: carry on with what you have."
                )
                self._refuse("budget_exceeded", message, limit, self.used(limit))

    @contextmanager
    def timing(self, hold: Hold, seconds_used: float = 0) -> Iterator[None]:
        """Time one call, and end it at its `timeout` or when `max_duration` is gone."""
        started = anyio.current_time() - max(self._head_start, seconds_used)
        deadline = started + (self.budget.timeout or math.inf)
        with (
            anyio.CancelScope() as drained,
            anyio.CancelScope(deadline=deadline) as slow,
            hold(slow),
        ):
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
    def latest_deadlines(self) -> Iterator[None]:
        """Move each running call's deadline to where it would be if the others ended now.

        This is only for reading that deadline, so the block must not await anything.
        """
        if (left := self.left("max_duration")) is not None:
            for cancel_scope in self._running:
                cancel_scope.deadline = anyio.current_time() + left
        try:
            yield
        finally:
            self._reschedule(self._running)

    def _reschedule(self, running: set[anyio.CancelScope]) -> None:
        """Move the calls' deadlines when one starts or ends, since they share the time left."""
        self._seconds, self._as_of = self.spent_here().seconds, anyio.current_time()
        self._running = running
        if (left := self.left("max_duration")) is not None:
            for cancel_scope in running:
                cancel_scope.deadline = self._as_of + left / len(running)

    def _exhausted(self, limit: str) -> NoReturn:
        used = self.used(limit)
        message = (
            f"The budget for {self.subject} is used up ({limit}: {round(used, 6):,.10g} of "
            f"{getattr(self.budget, limit):,.10g}). Do not try again: carry on with what you have."
        )
        self._refuse("budget_exceeded", message, limit, used)

    def _refuse(self, error: str, message: str, limit: str, used: float) -> NoReturn:
        reason = Reason(error, message, limit, getattr(self.budget, limit), used)
        raise BudgetExceeded(reason) if self.budget.on_exceeded == "raise" else CancelCall(reason)


def least_left(ledgers: list[Ledger], limit: str) -> float | None:
    amounts = [left for ledger in ledgers if (left := ledger.left(limit)) is not None]
    return min(amounts, default=None)
