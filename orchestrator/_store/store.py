"""The `Storage` plug-in, which keeps an orchestrator's runs in a database."""

import json
import threading

import anyio

from orchestrator._core.tree.cancellation import Spawn
from orchestrator._core.tree.checkpoints import StoredOptions
from orchestrator._records.errors import ConversationBusy
from orchestrator._records.trace import Usage
from orchestrator._store import calls, traces
from orchestrator._store.checkpointer import StoreCheckpointer
from orchestrator._store.counters import StoredRateCounters
from orchestrator._store.database import Database
from orchestrator._store.runs import root_row
from orchestrator._store.transaction import Transaction

# Nothing tells this process when another one gives up a conversation.
_SECONDS_BETWEEN_LOOKS = 0.05


class Store:
    """One orchestrator's connection to a store, with its rate counters and checkpointers."""

    def __init__(self, url: str) -> None:
        self.database = Database(url, create=True)
        self.rate_counters = StoredRateCounters(self.database)
        self._closing = threading.Event()

    async def open(self) -> None:
        await self.database.read(lambda transaction: None)

    async def close(self) -> None:
        await self.database.close()

    def checkpointer(self, options: StoredOptions, part_of: str, spawn: Spawn) -> StoreCheckpointer:
        return StoreCheckpointer(self.database, options, part_of, self._closing, spawn)

    def freeze(self) -> None:
        self._closing.set()

    async def options_of(self, id: str) -> StoredOptions:
        """Read what a run was started with, in order to resume it."""

        def read(transaction: Transaction) -> StoredOptions:
            row = root_row(transaction, id)
            if calls.waiting(transaction, [id]):
                raise ConversationBusy(
                    f"{id} is in use: it was submitted and has not ended. `attach` to it instead."
                )
            return StoredOptions(**json.loads(row.terms))

        return await self.database.read(read)

    async def wait_until_free(self, id: str, deadline: float) -> None:
        """Return once a run is not in use, or at the deadline. Another caller may take it first."""

        def is_in_use(transaction: Transaction) -> bool:
            owner = root_row(transaction, id).owner
            return bool(transaction.live_owners([owner]) or calls.waiting(transaction, [id]))

        while (left := deadline - anyio.current_time()) > 0 and await self.database.read(is_in_use):
            await anyio.sleep(min(left, _SECONDS_BETWEEN_LOOKS))

    async def usage_of(self, id: str) -> Usage:
        return await self.database.read(lambda transaction: traces.usage_of(transaction, [id])[id])
