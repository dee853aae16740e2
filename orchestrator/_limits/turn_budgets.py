"""The budgets and timeouts over the calls that one caller makes in one turn.

A snippet's own deadline, `sandbox_timeout`, is set in `_core/code/executor.py`.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import anyio

from orchestrator._limits.ledger import LIMITS, Hold, Ledger
from orchestrator._records.errors import BudgetExceeded, CancelCall
from orchestrator._records.reason import Reason
from orchestrator._spec.declarations.budget import Budget
from orchestrator._spec.reading.agent_spec import Target
from orchestrator._spec.settings import given_fields


class TurnBudgets:
    """Keeps one ledger for each budget: the caller's own, each `delegate_to`'s and each contract's.

    `subject` names the caller's own budgets in messages. `key` names the turn in a store.
    """

    def __init__(self, budgets: Iterable[Budget] = (), subject: str = "", key: str = "") -> None:
        self.overall = [Ledger(budget, subject, f"{key}/{n}") for n, budget in enumerate(budgets)]
        """The ledgers that apply to every call."""
        self._key = key
        self._ledgers: dict[str, Ledger] = {}

    def ledgers_for(self, target: Target) -> list[Ledger]:
        """List the ledgers that a call to this target must clear, outermost first."""
        callee, contract = target.callee, target.contract
        from_caller = given_fields(callee.budget) if callee.budget else {}
        from_contract = given_fields(contract.budget) if contract and contract.budget else {}
        ledgers = list(self.overall)
        if callee.budget:
            ledgers.append(self._ledger(callee.name, from_caller))
        if from_contract:
            # A limit that `delegate_to` sets replaces the contract's. It covers all the agent's
            # contracts together, in the ledger above, so it is left out of this one.
            replaced = dict.fromkeys(from_caller.keys() & {*LIMITS, "timeout"})
            ledgers.append(self._ledger(target.name, from_contract | from_caller | replaced))
        return ledgers

    def share_all(self, targets: Iterable[Target]) -> list[Ledger]:
        """List every ledger for these targets, set to count other processes' spending too."""
        for target in targets:
            self.ledgers_for(target)
        ledgers = [*self.overall, *self._ledgers.values()]
        for ledger in ledgers:
            ledger.share()
        return ledgers

    def _ledger(self, subject: str, settings: dict[str, Any]) -> Ledger:
        if subject not in self._ledgers:
            self._ledgers[subject] = Ledger(Budget(**settings), subject, f"{self._key}/{subject}")
        return self._ledgers[subject]


class Reservation:
    """Checks one call against its ledgers, and counts it in them before it starts.

    There is no `await` between the check and the count, so `max_calls` is exact. A call that goes
    on after a pause or a crash has been checked and counted already, and has `seconds_used`.
    """

    def __init__(self, ledgers: list[Ledger], seconds_used: float | None = None) -> None:
        self.ledgers = ledgers
        self.seconds_used = seconds_used or 0
        self._counted_in = ledgers if seconds_used is None else []
        for ledger in self._counted_in:
            ledger.check(*LIMITS)
        for ledger in self._counted_in:
            ledger.calls += 1

    def refund(self) -> None:
        """Take back the count of a call that never started."""
        for ledger in self._counted_in:
            ledger.calls -= 1

    @contextmanager
    def timing(self, hold: Hold) -> Iterator[None]:
        """Hold the call to the `timeout` and `max_duration` of each of its budgets."""
        try:
            # While a message waited in a queue, other calls may have used up the time.
            for ledger in self.ledgers:
                ledger.check("max_duration")
        except (BudgetExceeded, CancelCall):
            self.refund()
            raise
        with ExitStack() as clocks:
            for ledger in self.ledgers:
                if ledger.budget.timeout is not None or ledger.budget.max_duration is not None:
                    clocks.enter_context(ledger.timing(hold, self.seconds_used))
            yield


class SharedTimeout:
    """Each call enforces the timeout itself, so that its node in the trace shows the timeout."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._at = anyio.current_time() + seconds

    @contextmanager
    def enforced(self, hold: Hold, seconds_used: float = 0) -> Iterator[None]:
        if anyio.current_time() < (deadline := self._at - seconds_used):
            with anyio.CancelScope(deadline=deadline) as cancel_scope, hold(cancel_scope):
                yield
            if not cancel_scope.cancelled_caught:
                return
        message = f"The call ran past the timeout of {self._seconds:g} s, and was stopped."
        raise CancelCall(Reason("timeout", message, "timeout", self._seconds, self._seconds))
