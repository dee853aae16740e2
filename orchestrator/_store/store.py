import json

from orchestrator._definitions.saved import Terms
from orchestrator._definitions.usage import Usage
from orchestrator._delegating.headcount import Headcount
from orchestrator._store import calls, conversations, traces
from orchestrator._store.counters import StoredCounters
from orchestrator._store.database import Database
from orchestrator._store.journal import StoreJournal
from orchestrator._store.ledgers import StoredHeadcount
from orchestrator._store.runs import root_row
from orchestrator._store.transaction import Transaction


class Store:
    """One orchestrator's use of a database."""

    def __init__(self, url: str) -> None:
        self.database = Database(url, create=True)
        self.counters = StoredCounters(self.database)

    async def open(self) -> None:
        await self.database.read(lambda transaction: None)

    async def close(self) -> None:
        await self.database.close()

    def journal(self, terms: Terms | None = None, run: str = "") -> StoreJournal:
        return StoreJournal(self.database, terms, run)

    def headcount(self, turn: str, root: str) -> Headcount:
        return StoredHeadcount(self.database, turn, root)

    async def terms_of(self, id: str) -> Terms:
        """Of a run that is to be resumed."""

        def read(transaction: Transaction) -> Terms:
            row = root_row(transaction, id)
            if calls.waiting(transaction, [id]):
                raise conversations.InUse(
                    f"{id} is in use: it was submitted and has not ended. `attach` to it instead."
                )
            return Terms(**json.loads(row.terms))

        return await self.database.read(read)

    async def usage_of(self, id: str) -> Usage:
        return await self.database.read(lambda transaction: traces.usage_of(transaction, [id])[id])
