"""The spending against budgets, and the counts of agents, that several processes share."""

from collections.abc import Sequence

from sqlalchemy import func, select, update

from orchestrator._limits.ledger import Spent
from orchestrator._limits.tree_limits import AgentCounter
from orchestrator._store.database import Database
from orchestrator._store.tables import headcounts, spending
from orchestrator._store.transaction import Transaction


def spent_by_others(transaction: Transaction, shares: Sequence[tuple[str, str]]) -> list[Spent]:
    """For each pair of a ledger's key and a share's id, sum that ledger's other shares."""
    keys, mine = zip(*shares, strict=True)
    sums = (func.sum(spending.c[name]) for name in Spent._fields)
    query = select(spending.c.ledger, *sums).group_by(spending.c.ledger)
    rows = transaction.execute(
        query.where(spending.c.ledger.in_(keys), spending.c.share.not_in(mine))
    )
    found = {
        key: Spent(int(calls), int(tokens), cost, time) for key, calls, tokens, cost, time in rows
    }
    return [found.get(key, Spent()) for key in keys]


class StoredAgentCounter(AgentCounter):
    def __init__(self, database: Database, turn_id: str, root_id: str) -> None:
        super().__init__(turn_id, root_id)
        self._database = database

    def release(self) -> None:
        self._database.write_soon(lambda transaction: self._add(transaction, -1))

    async def _take(self, allowed: int | None) -> int | None:
        def take(transaction: Transaction) -> int | None:
            # The count is raised before it is checked, because that locks the row. No other process
            # can then change it between the two steps.
            row = transaction.insert(headcounts).values(
                turn=self.turn_id, run=self.root_id, started=1
            )
            one_more = {"started": headcounts.c.started + 1}
            counted = row.on_conflict_do_update(index_elements=["turn"], set_=one_more)
            started: int = transaction.execute(counted.returning(headcounts.c.started)).scalar_one()
            if allowed is None or started <= allowed:
                return None
            self._add(transaction, -1)
            return started - 1

        def undo(refused_at: int | None, transaction: Transaction) -> None:
            if refused_at is None:
                self._add(transaction, -1)

        return await self._database.acquire(take, undo)

    def _add(self, transaction: Transaction, amount: int) -> None:
        mine = update(headcounts).where(headcounts.c.turn == self.turn_id)
        transaction.execute(mine.values(started=headcounts.c.started + amount))
