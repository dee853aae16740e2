"""The counters that all the processes that use a store share: of rate limits, and of agents."""

import hashlib
import secrets
from collections.abc import Mapping
from functools import partial
from typing import Any

from sqlalchemy import (
    Row,
    Select,
    bindparam,
    case,
    delete,
    exists,
    insert,
    select,
    update,
)

from orchestrator._limits.rate_limiter import refusal_by
from orchestrator._limits.rate_queues import RUNNING, RateRefusal
from orchestrator._limits.tree_limits import TurnCounter
from orchestrator._spec.declarations.budget import RateLimit
from orchestrator._store.database import Database
from orchestrator._store.tables import headcounts, rate_events, rate_keys, running_agents
from orchestrator._store.transaction import Transaction

_KEYS_PER_SWEEP = 16
_IS_IDLE = ~exists().where(
    rate_events.c.key == rate_keys.c.key,
    rate_events.c.at > bindparam("now") - rate_keys.c.longest_window,
)
_NEXT_KEYS = (
    select(rate_keys.c.key, _IS_IDLE.label("is_idle"))
    .where(rate_keys.c.key > bindparam("after"))
    .order_by(rate_keys.c.key)
    .limit(_KEYS_PER_SWEEP)
)
# Each event has its counter's running total, so a window's sum needs only the events at its ends.
_EVENT = (
    select(rate_events)
    .where(rate_events.c.key == bindparam("key"), rate_events.c.counter == bindparam("counter"))
    .limit(1)
)
_EARLIEST = _EVENT.order_by(rate_events.c.at, rate_events.c.total)
_FIRST_AFTER = _EARLIEST.where(rate_events.c.at > bindparam("start"))
_FIRST_FROM = _EARLIEST.where(rate_events.c.at >= bindparam("start"))
_FIRST_ABOVE = _EVENT.where(rate_events.c.total > bindparam("total")).order_by(rate_events.c.total)
_LAST = _EVENT.order_by(rate_events.c.total.desc())


class StoredRateCounters:
    def __init__(self, database: Database) -> None:
        self._database = database
        # Each process begins at a random key, so that short-lived ones cover the table together.
        self._swept_to = secrets.token_hex(32)

    async def take(self, limit: RateLimit, amounts: Mapping[str, int]) -> RateRefusal | None:
        def take(transaction: Transaction) -> tuple[RateRefusal | None, float]:
            key = _Key(transaction, limit)
            if not (refusal := refusal_by(limit, amounts, key.count, key.seconds_until_below)):
                for counter, amount in amounts.items():
                    key.add(counter, amount)
            if RUNNING in amounts:
                self._sweep(transaction, key.now)
            return refusal, key.now

        def undo(taken: tuple[RateRefusal | None, float], transaction: Transaction) -> None:
            refusal, at = taken
            if not refusal and any(amounts.values()):
                _Key(transaction, limit).take_back(amounts, at)

        refusal, _ = await self._database.acquire(take, undo)
        return refusal

    def add(self, limit: RateLimit, amounts: Mapping[str, int]) -> None:
        if any(amounts.values()):
            self._database.write_soon(partial(_add, limit, amounts))

    def _sweep(self, transaction: Transaction, now: float) -> None:
        """Look at the next few keys, and delete those that have counted nothing in their window.

        An admission adds at most one key and looks at many, so idle keys cannot pile up.
        """
        rows = transaction.execute(_NEXT_KEYS, {"after": self._swept_to, "now": now}).all()
        self._swept_to = rows[-1].key if len(rows) == _KEYS_PER_SWEEP else ""
        if idle := [row.key for row in rows if row.is_idle]:
            _delete_if_idle(transaction, idle, now)


def _delete_if_idle(transaction: Transaction, keys: list[str], now: float) -> None:
    # This transaction holds a key already, so waiting for another one could deadlock.
    lock = select(rate_keys.c.key).where(rate_keys.c.key.in_(keys))
    locked = transaction.execute(lock.with_for_update(skip_locked=True)).scalars().all()
    # Another process may have used a key just before it was locked.
    still_idle = delete(rate_keys).where(rate_keys.c.key.in_(locked), _IS_IDLE)
    deleted = transaction.execute(still_idle.returning(rate_keys.c.key), {"now": now}).scalars()
    transaction.execute(delete(rate_events).where(rate_events.c.key.in_(deleted.all())))


def _add(limit: RateLimit, amounts: Mapping[str, int], transaction: Transaction) -> None:
    key = _Key(transaction, limit)
    for counter, amount in amounts.items():
        key.add(counter, amount)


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
        self.now = transaction.now()
        old = (rate_events.c.key == self._key, rate_events.c.at <= self.now - longest)
        transaction.execute(delete(rate_events).where(*old))

    def count(self, counter: str) -> int:
        if counter == RUNNING:
            return self._running()
        first = self._event(_FIRST_AFTER, counter, start=self.now - self._window)
        last = first and self._event(_LAST, counter)
        return int(last.total - first.total + first.amount) if first and last else 0

    def seconds_until_below(self, counter: str, allowed: int) -> float:
        """Say when enough of a full counter's events will have left the window."""
        last = self._event(_LAST, counter)
        last_to_expire = last and self._event(_FIRST_ABOVE, counter, total=last.total - allowed)
        assert last_to_expire
        return float(last_to_expire.at + self._window - self.now)

    def take_back(self, amounts: Mapping[str, int], at: float) -> None:
        """Undo what was added at one time, for work that was cancelled before it could begin."""
        for counter, amount in amounts.items():
            if counter == RUNNING:
                self.add(RUNNING, -amount)
            elif amount and (event := self._event(_FIRST_FROM, counter, start=at)):
                own = (rate_events.c.key == self._key, rate_events.c.counter == counter)
                total = rate_events.c.total
                self._transaction.execute(delete(rate_events).where(*own, total == event.total))
                later = update(rate_events).where(*own, total > event.total)
                self._transaction.execute(later.values(total=total - event.amount))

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
            last = self._event(_LAST, counter)
            # The times must be in the order of the totals, even if the clock has been set back.
            at, total = (max(self.now, last.at), last.total) if last else (self.now, 0)
            event = {"key": self._key, "at": at, "counter": counter, "amount": amount}
            transaction.execute(insert(rate_events), event | {"total": total + amount})

    def _event(self, query: Select[Any], counter: str, **bounds: float) -> Row[Any] | None:
        values = {"key": self._key, "counter": counter, **bounds}
        return self._transaction.execute(query, values).first()

    def _running(self) -> int:
        """Count the running agents of the processes that are alive.

        The row of a process that seems dead is kept, because it may only have lost its connection.
        """
        query = select(running_agents).where(running_agents.c.key == self._key)
        rows = self._transaction.execute(query).all()
        live_owners = self._transaction.live_owners([row.owner for row in rows])
        return sum(row.agents for row in rows if row.owner in live_owners)


class StoredTurnCounter(TurnCounter):
    def __init__(self, database: Database, turn_id: str, root_id: str) -> None:
        super().__init__(turn_id, root_id)
        self._database = database

    def release(self, key: str) -> None:
        super().release(key)
        self._database.write_soon(lambda transaction: self._subtract(transaction, key))

    async def _take(self, key: str, allowed: int | None) -> bool:
        def take(transaction: Transaction) -> tuple[bool, int]:
            # The count is raised before it is checked, because that locks the row. No other process
            # can then change it between the two steps.
            row = transaction.insert(headcounts).values(
                turn=self._row(key), run=self.root_id, started=1
            )
            one_more = {"started": headcounts.c.started + 1}
            counted = row.on_conflict_do_update(index_elements=["turn"], set_=one_more)
            started: int = transaction.execute(counted.returning(headcounts.c.started)).scalar_one()
            if allowed is None or started <= allowed:
                return True, started
            self._subtract(transaction, key)
            return False, started - 1

        def undo(taken: tuple[bool, int], transaction: Transaction) -> None:
            if taken[0]:
                self._subtract(transaction, key)

        is_taken, self.counts[key] = await self._database.acquire(take, undo)
        return is_taken

    def _row(self, key: str) -> str:
        return f"{self.turn_id}/{key}" if key else self.turn_id

    def _subtract(self, transaction: Transaction, key: str) -> None:
        mine = update(headcounts).where(headcounts.c.turn == self._row(key))
        transaction.execute(mine.values(started=headcounts.c.started - 1))
