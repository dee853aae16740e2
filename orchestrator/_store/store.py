"""The `Storage` plug-in, which keeps an orchestrator's runs in a database."""

import json
import math
import threading
from collections.abc import Collection, Mapping
from datetime import datetime

import anyio

from orchestrator._core.tree.cancellation import Spawn
from orchestrator._core.tree.checkpoints import StoredOptions
from orchestrator._records.errors import ConfigError, ConversationBusy
from orchestrator._records.summary import ConversationSummary
from orchestrator._records.trace import Usage
from orchestrator._store import calls, conversations, listing, runs, traces
from orchestrator._store.checkpointer import StoreCheckpointer
from orchestrator._store.counters import StoredRateCounters
from orchestrator._store.database import Database
from orchestrator._store.group_commit import GroupCommit
from orchestrator._store.transaction import Transaction

# Nothing tells this process when another one gives up a conversation.
_SECONDS_BETWEEN_LOOKS = 0.05
_LARGEST_PAGE = 10_000


class Store:
    """One orchestrator's connection to a store, with its rate counters and checkpointers."""

    def __init__(self, url: str) -> None:
        self.database = Database(url, create=True)
        self.rate_counters = StoredRateCounters(self.database)
        self._commits = GroupCommit(self.database)
        self._closing = threading.Event()

    async def open(self) -> None:
        await self.database.read(lambda transaction: None)

    async def close(self) -> None:
        self._commits.close()
        await self.database.close()

    def checkpointer(self, options: StoredOptions, part_of: str, spawn: Spawn) -> StoreCheckpointer:
        return StoreCheckpointer(self._commits, options, part_of, self._closing, spawn)

    def freeze(self) -> None:
        self._closing.set()

    async def options_of(self, id: str) -> StoredOptions:
        """Read what a run was started with, in order to resume it."""

        def read(transaction: Transaction) -> StoredOptions:
            row = runs.root_row(transaction, id)
            if calls.waiting(transaction, [id]):
                raise ConversationBusy(
                    f"{id} is in use: it was submitted and has not ended. `attach` to it instead."
                )
            options = StoredOptions(**json.loads(row.terms))
            entry = listing.entries(transaction, [id]).get(id)
            options.keywords["labels"] = (
                entry.labels if entry else {}
            )  # `resume` may have added some
            return options

        return await self.database.read(read)

    async def wait_until_free(self, id: str, deadline: float) -> None:
        """Return once a run is not in use, or at the deadline. Another caller may take it first."""

        def is_in_use(transaction: Transaction) -> bool:
            owner = runs.root_row(transaction, id).owner
            return bool(transaction.live_owners([owner]) or calls.waiting(transaction, [id]))

        while (left := deadline - anyio.current_time()) > 0 and await self.database.read(is_in_use):
            await anyio.sleep(min(left, _SECONDS_BETWEEN_LOOKS))

    async def page(
        self, labels: Mapping[str, str], state: str | None, before: object, limit: int
    ) -> list[ConversationSummary]:
        if type(limit) is not int or not 1 <= limit <= _LARGEST_PAGE:
            raise ConfigError(f"limit must be a number from 1 to {_LARGEST_PAGE:,}, not {limit!r}")
        position = None if before is None else _position(before)
        return await self.database.read(lambda tx: runs.page(tx, labels, state, position, limit))

    async def delete(self, id: str) -> bool:
        """Delete a run, and say whether it was waiting for a worker."""

        def delete(transaction: Transaction) -> bool:
            runs.root_row(transaction, id)
            was_queued = bool(calls.waiting(transaction, [id]))
            runs.delete(transaction, id)
            return was_queued

        return await self.database.write(delete)

    async def deleted_among(self, ids: Collection[str]) -> Collection[str]:
        return await self.database.read(lambda transaction: conversations.missing(transaction, ids))

    async def usage_of(self, id: str) -> Usage:
        return await self.database.read(lambda transaction: traces.usage_of(transaction, [id])[id])


def _position(before: object) -> listing.Position:
    if isinstance(before, ConversationSummary):
        return listing.Position(before.updated, before.id)
    if isinstance(before, datetime):
        return listing.Position(before.timestamp())
    if isinstance(before, int | float) and not isinstance(before, bool) and abs(before) < math.inf:
        return listing.Position(float(before))
    raise ConfigError(
        "before must be the last item of a page, a datetime, or seconds since the epoch such as "
        f"that item's `updated`, not {before!r:.100}"
    )
