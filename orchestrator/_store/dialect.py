"""The little that differs between the two kinds of database."""

from collections.abc import Collection
from typing import Any, Protocol

from sqlalchemy import URL, Connection, Engine, Table, make_url
from sqlalchemy.exc import ArgumentError

from orchestrator._records.errors import ConfigError


class Dialect(Protocol):
    """An owner is one open store. It is alive for as long as it holds a lock that the kernel, or
    the server, drops when its process dies. So a crash needs no lease to run out.
    """

    engine: Engine
    name: str
    """For messages. It holds no password."""

    def check_exists(self) -> None:
        """Before reading, which must not create a database."""

    def arrive(self) -> None:
        """Be an owner from now on. It comes before the first write."""

    def leave(self) -> None: ...

    def living(self, connection: Connection, owners: Collection[int]) -> set[int]: ...

    def begin(self, connection: Connection, *, write: bool) -> None: ...

    def lock_format(self, connection: Connection) -> None:
        """Be the only one to migrate, until this transaction ends."""

    def now(self, connection: Connection) -> float:
        """The one clock of all who use this store."""

    @staticmethod
    def insert(table: Table) -> Any:
        """An `INSERT` that has `ON CONFLICT`."""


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
    # What was given is not repeated, as it may hold a password.
    raise ConfigError(
        'a store is a URL such as "sqlite:///agents.db" or "postgresql://user@host/database"'
        + (f", and '{url.drivername}' is neither of those kinds" if url else "")
    )


def _parsed(address: str) -> URL | None:
    try:
        return make_url(address)
    except (ArgumentError, ValueError):
        return None
