"""The operations that differ between SQLite and PostgreSQL."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Any, Protocol

from sqlalchemy import URL, Connection, Engine, Table, make_url
from sqlalchemy.exc import ArgumentError

from orchestrator._records.errors import ConfigError


class Dialect(Protocol):
    """What the store needs from one kind of database.

    Each open store is an owner, which is identified by a number. An owner is alive for as long as
    it holds a lock, which the kernel or the database server drops when the owner's process dies. So
    after a crash, nobody has to wait for a lease to expire.
    """

    engine: Engine
    name: str
    """The name of the store in error messages. It never includes a password."""

    @property
    def in_use(self) -> AbstractContextManager[object]:
        """Is entered for as long as a connection is being used."""

    def around_fork(self) -> AbstractContextManager[object]:
        """Keep the connections in a state in which it is safe for the process to fork."""

    def disown(self) -> None:
        """In a forked child, close the inherited descriptor that holds the owner's lock.

        Otherwise a parent that has died would count as alive for as long as the child lived.
        """

    def check_exists(self) -> None:
        """Raise `StoreError` if merely connecting in order to read would create a database."""

    def register_owner(self) -> None:
        """Take the lock that marks this owner as alive. It is called before the first write."""

    def close(self) -> None:
        """Close the connections, and release the owner's lock."""

    def live_owners(self, connection: Connection, owners: Collection[int]) -> set[int]:
        """Return the owners, among those given, that still hold their locks."""

    def begin(self, connection: Connection, *, write: bool) -> None: ...

    def lock_format(self, connection: Connection) -> None:
        """Keep other processes from migrating the store until this transaction ends."""

    def now(self, connection: Connection) -> float:
        """Return the time on a clock that all the processes that use this store share."""

    @staticmethod
    def insert(table: Table) -> Any:
        """Return an `INSERT` statement that supports `ON CONFLICT`."""


def dialect_for(address: str, owner: int) -> Dialect:
    url = _parsed(address)
    if url and url.get_backend_name() == "sqlite":
        from orchestrator._store.sqlite import Sqlite

        if url.database in (None, "", ":memory:") or "?" in address:
            raise ConfigError('a SQLite store is a file, with no options: "sqlite:///agents.db"')
        return Sqlite(url, owner)
    if url and url.get_backend_name() in ("postgresql", "postgres"):
        from orchestrator._store.postgres import Postgres

        return Postgres(url, owner)
    # The message does not repeat the address, because it may include a password.
    raise ConfigError(
        'a store is a URL such as "sqlite:///agents.db" or "postgresql://user@host/database"'
        + (f", and '{url.drivername}' is neither of those kinds" if url else "")
    )


def _parsed(address: str) -> URL | None:
    try:
        return make_url(address)
    except (ArgumentError, ValueError):
        return None
