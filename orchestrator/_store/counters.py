"""The counters of rate limits, which all the processes that use a store share."""

import hashlib
from collections.abc import Mapping
from functools import partial

from sqlalchemy import case, delete, func, insert, select

from orchestrator._limits.rate_limiter import RUNNING, at_their_limit
from orchestrator._spec.budget import RateLimit
from orchestrator._store.database import Database
from orchestrator._store.tables import rate_events, rate_keys, running_agents
from orchestrator._store.transaction import Transaction


class StoredRateCounters:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def take(self, limit: RateLimit, amounts: Mapping[str, int]) -> list[str]:
        def take(transaction: Transaction) -> list[str]:
            key = _Key(transaction, limit)
            if not (violations := at_their_limit(limit, amounts, key.count)):
                for counter, amount in amounts.items():
                    key.add(counter, amount)
            return violations

        def undo(violations: list[str], transaction: Transaction) -> None:
            # Only a running agent's place needs this. The other counts expire with their window.
            if RUNNING in amounts and not violations:
                _add(limit, RUNNING, -amounts[RUNNING], transaction)

        return await self._database.acquire(take, undo)

    def add(self, limit: RateLimit, counter: str, amount: int) -> None:
        if amount:
            self._database.write_soon(partial(_add, limit, counter, amount))


def _add(limit: RateLimit, counter: str, amount: int, transaction: Transaction) -> None:
    _Key(transaction, limit).add(counter, amount)


class _Key:
    """The counters of one rate limit key. Creating it locks them until the transaction ends."""

    def __init__(self, transaction: Transaction, limit: RateLimit) -> None:
        self._transaction = transaction
        self._window = limit.window
        self._key = hashlib.sha256(ascii(limit.key).encode()).hexdigest()
        kept = rate_keys.c.longest_window
        row = transaction.insert(rate_keys).values(key=self._key, longest_window=limit.window)
        longer = {"longest_window": case((kept < limit.window, limit.window), else_=kept)}
        locked = row.on_conflict_do_update(index_elements=["key"], set_=longer)
        longest = transaction.execute(locked.returning(kept)).scalar_one()
        self._now = transaction.now()
        old = (rate_events.c.key == self._key, rate_events.c.at <= self._now - longest)
        transaction.execute(delete(rate_events).where(*old))

    def count(self, counter: str) -> int:
        if counter == RUNNING:
            return self._running()
        query = select(func.sum(rate_events.c.amount)).where(
            rate_events.c.key == self._key,
            rate_events.c.at > self._now - self._window,
            rate_events.c.counter == counter,
        )
        return int(self._transaction.execute(query).scalar() or 0)

    def add(self, counter: str, amount: int) -> None:
        transaction = self._transaction
        if counter == RUNNING:
            mine = {"key": self._key, "owner": transaction.owner, "agents": max(amount, 0)}
            more = {"agents": running_agents.c.agents + amount}
            row = transaction.insert(running_agents).values(mine)
            transaction.execute(
                row.on_conflict_do_update(index_elements=["key", "owner"], set_=more)
            )
            none = (running_agents.c.key == self._key, running_agents.c.agents <= 0)
            transaction.execute(delete(running_agents).where(*none))
        elif amount:
            event = {"key": self._key, "at": self._now, "counter": counter, "amount": amount}
            transaction.execute(insert(rate_events), event)

    def _running(self) -> int:
        """Count the running agents of the processes that are alive.

        The row of a process that seems dead is kept, because it may only have lost its connection.
        """
        query = select(running_agents).where(running_agents.c.key == self._key)
        rows = self._transaction.execute(query).all()
        live_owners = self._transaction.live_owners([row.owner for row in rows])
        return sum(row.agents for row in rows if row.owner in live_owners)
