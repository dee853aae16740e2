"""An open database transaction, with the operations that depend on the dialect."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import Connection, Table

from orchestrator._store.dialect import Dialect


class Transaction:
    def __init__(self, connection: Connection, dialect: Dialect, owner: int) -> None:
        self.execute = connection.execute
        self.insert = dialect.insert
        self.store = dialect.name
        self.owner = owner
        """The number that identifies this process in the store."""
        self._connection = connection
        self._dialect = dialect

    def now(self) -> float:
        return self._dialect.now(self._connection)

    def live_owners(self, owners: Collection[int | None]) -> set[int]:
        return self._dialect.live_owners(self._connection, {o for o in owners if o is not None})

    def put(self, table: Table, rows: Sequence[dict[str, Any]]) -> None:
        """Insert whole rows, and replace any that have the same primary keys."""
        if rows:
            self.execute(_upsert(self._dialect.insert, table), rows)


@functools.cache
def _upsert(insert: Any, table: Table) -> Any:
    statement = insert(table)
    rest = {c.name: statement.excluded[c.name] for c in table.columns if not c.primary_key}
    return statement.on_conflict_do_update(index_elements=table.primary_key, set_=rest)
