"""An open transaction, and the operations that differ between SQLite and PostgreSQL."""

import functools
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from sqlalchemy import Connection, Engine, Table
from sqlalchemy.sql.dml import UpdateBase


class Dialect:
    """What the store needs from one kind of database.

    Each open store is an owner, which is identified by a number. An owner is alive for as long as
    it holds a lock, which the kernel or the database server drops when the owner's process dies. So
    after a crash, nobody has to wait for a lease to expire.
    """

    engine: Engine
    name: str
    """The name of the store in error messages. It never includes a password."""
    in_use: AbstractContextManager[object] = nullcontext()
    """Is entered for as long as a connection is being used."""
    insert: Callable[[Table], Any]
    """Makes an `INSERT` statement that supports `ON CONFLICT`."""

    @functools.cached_property
    def compiled(self) -> dict[tuple[UpdateBase, tuple[str, ...]], str]:
        """The SQL of each statement that `for_each` has run, by the names of its parameters."""
        return {}

    def around_fork(self) -> AbstractContextManager[object]:
        """Keep the connections in a state in which it is safe for the process to fork."""
        return nullcontext()

    def disown(self) -> None:
        """In a forked child, close the inherited descriptor that holds the owner's lock.

        Otherwise a parent that has died would count as alive for as long as the child lived.
        """
        raise NotImplementedError

    def check_exists(self) -> None:
        """Raise `StoreError` if merely connecting in order to read would create a database."""

    def create(self) -> None:
        """Make the empty database, if that is up to this process and nobody has done so."""

    def explain(self, error: BaseException) -> str:
        """Say why the driver raised this. Its message has neither the statement nor any data."""
        return str(error).strip().partition("\n")[0]

    def register_owner(self) -> None:
        """Take the lock that marks this owner as alive, unless each connection takes it itself."""

    def close(self) -> None:
        """Close the connections, and release the owner's lock."""
        self.engine.dispose()

    def live_owners(self, connection: Connection, owners: Collection[int]) -> set[int]:
        """Return the owners, among those given, that still hold their locks."""
        raise NotImplementedError

    def begin(self, connection: Connection, *, write: bool) -> None:
        """Begin a transaction, unless the driver does that itself."""

    def lock_format(self, connection: Connection) -> None:
        """Keep others from migrating until this transaction ends, if several can write at once."""

    def now(self, connection: Connection) -> float:
        """Return the time on a clock that all the processes that use this store share."""
        return time.time()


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

    def for_each(self, statement: UpdateBase, rows: Sequence[dict[str, Any]]) -> int:
        """Run a constant statement with each row's parameters, and count the rows that it changed.

        The driver gets them as they are, since SQLAlchemy's conversions take longer than it does.
        """
        if not rows:
            return 0
        compiled, keys = self._dialect.compiled, tuple(rows[0])
        if not (sql := compiled.get((statement, keys))):
            sql = str(statement.compile(self._connection, column_keys=list(keys)))
            compiled[statement, keys] = sql
        return self._connection.exec_driver_sql(sql, list(rows)).rowcount

    def add(self, table: Table, rows: Sequence[dict[str, Any]]) -> int:
        """Insert whole rows, apart from any whose primary keys are taken. Count those inserted."""
        return self.for_each(_insert_if_new(self._dialect.insert, table), rows)

    def put(self, table: Table, rows: Sequence[dict[str, Any]]) -> None:
        """Insert whole rows, and replace any that have the same primary keys."""
        self.for_each(_upsert(self._dialect.insert, table), rows)


@functools.cache
def _insert_if_new(insert: Any, table: Table) -> Any:
    return insert(table).on_conflict_do_nothing()


@functools.cache
def _upsert(insert: Any, table: Table) -> Any:
    statement = insert(table)
    rest = {c.name: statement.excluded[c.name] for c in table.columns if not c.primary_key}
    return statement.on_conflict_do_update(index_elements=table.primary_key, set_=rest)
