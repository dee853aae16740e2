"""The ledgers of one caller's turn, and the reservation that each call holds in them."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from orchestrator._definitions.budget import Budget
from orchestrator._definitions.plan import Target
from orchestrator._definitions.settings import given
from orchestrator._delegating.frame import Frame
from orchestrator._delegating.ledger import LIMITS, Ledger


class Reservation:
    """Taken before a call starts, with no await in between, so `max_calls` is exact."""

    def __init__(self, ledgers: list[Ledger], frame: Frame) -> None:
        frame.check_spending()
        for ledger in ledgers:
            ledger.check(*LIMITS)
        for ledger in ledgers:
            ledger.calls += 1
        self.ledgers = ledgers

    def refund(self) -> None:
        """For a call that never started."""
        for ledger in self.ledgers:
            ledger.calls -= 1

    @contextmanager
    def timing(self) -> Iterator[None]:
        with ExitStack() as clocks:
            for ledger in self.ledgers:
                if ledger.budget.timeout is not None or ledger.budget.max_duration is not None:
                    # A queued message may find that others have used the time meanwhile.
                    ledger.check("max_duration")
                    clocks.enter_context(ledger.timing())
            yield


class Accounts:
    def __init__(self, budgets: Iterable[Budget], subject: str, key: str) -> None:
        self.overall = [Ledger(budget, subject, f"{key}/{n}") for n, budget in enumerate(budgets)]
        self._key = key
        self._ledgers: dict[str, Ledger] = {}

    def of(self, target: Target) -> list[Ledger]:
        """The ledgers that a call must clear, outermost first."""
        site, contract = target.site, target.contract
        from_site = given(site.budget) if site.budget else {}
        from_contract = given(contract.budget) if contract and contract.budget else {}
        ledgers = list(self.overall)
        if site.budget:
            ledgers.append(self._ledger(site.name, from_site))
        if from_contract:
            # The site's limits are over all its contracts together, so they are not repeated here.
            overridden = dict.fromkeys(from_site.keys() & {*LIMITS, "timeout"})
            settings = from_contract | from_site | overridden
            ledgers.append(self._ledger(target.name, settings))
        return ledgers

    def shared(self, targets: Iterable[Target]) -> list[Ledger]:
        """Every ledger that calls to these could meet, set to count earlier processes too."""
        for target in targets:
            self.of(target)
        ledgers = [*self.overall, *self._ledgers.values()]
        for ledger in ledgers:
            ledger.share()
        return ledgers

    def _ledger(self, subject: str, settings: dict[str, Any]) -> Ledger:
        if subject not in self._ledgers:
            self._ledgers[subject] = Ledger(Budget(**settings), subject, f"{self._key}/{subject}")
        return self._ledgers[subject]
