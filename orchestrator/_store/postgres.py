"""The dialect for PostgreSQL, whose store any number of machines can share."""

import os
import weakref
from collections.abc import Collection
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, create_engine, event, text
from sqlalchemy.dialects.postgresql import insert

from orchestrator._records.errors import StoreError, require_extra
from orchestrator._store.transaction import Dialect

# With these settings, the client and the server each drop a connection about 15 s after the other
# end falls silent.
_CLIENT_SETTINGS = {
    "connect_timeout": "10",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "5",
    "tcp_user_timeout": "15000",
    "client_encoding": "utf8",
}
_SERVER_SETTINGS = (
    "SET tcp_keepalives_idle = 5; SET tcp_keepalives_interval = 2; SET tcp_keepalives_count = 5; "
    "SET tcp_user_timeout = 15000; "
    # A process that is frozen in a transaction must not hold its rows for ever.
    "SET idle_in_transaction_session_timeout = 15000"
)
_PREPARED = "_pg3_"
"""The start of the names that psycopg gives to a connection's prepared statements."""
_HAS_A_LOCK = "SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()"
_POOLED = (
    "That happens behind a pooler in transaction mode, such as PgBouncer. The store needs a direct "
    "connection or session mode, because a session's lock shows that a conversation is in use."
)
_FORMAT_LOCK = 0x6F7263686573
_OWNERS = text(
    "SELECT classid::bigint << 32 | objid::bigint FROM pg_locks "
    "WHERE locktype = 'advisory' AND objsubid = 1"
)
_NOW = text("SELECT extract(epoch FROM clock_timestamp())")


class Postgres(Dialect):
    def __init__(self, url: URL, owner: int) -> None:
        require_extra("postgres", "A PostgreSQL store", "psycopg")
        self._owner = owner
        self._connections: weakref.WeakSet[Any] = weakref.WeakSet()
        self.insert = insert
        self.name = url.set(query={}).render_as_string(hide_password=True)
        self.engine = create_engine(
            url.set(drivername="postgresql+psycopg", query={**_CLIENT_SETTINGS, **url.query}),
            isolation_level="READ COMMITTED",
            pool_pre_ping=True,
        )
        event.listen(self.engine, "connect", self._configure)

    def disown(self) -> None:
        # Closing a connection through the driver would tell the server to end the parent's session.
        with Path(os.devnull).open() as nothing:
            for connection in self._connections:
                if not connection.closed:
                    os.dup2(nothing.fileno(), connection.fileno(), inheritable=False)

    def live_owners(self, connection: Connection, owners: Collection[int]) -> set[int]:
        return set(connection.scalars(_OWNERS)).intersection(owners) if owners else set()

    def lock_format(self, connection: Connection) -> None:
        connection.execute(text("SELECT pg_advisory_xact_lock(:key)"), {"key": _FORMAT_LOCK})

    def now(self, connection: Connection) -> float:
        return float(connection.execute(_NOW).scalar_one())

    def explain(self, error: BaseException) -> str:
        cause = super().explain(error)
        return f"{cause}. {_POOLED}" if _PREPARED in cause else cause

    def _configure(self, connection: Any, _: object) -> None:
        self._connections.add(connection)
        # A pooler that keeps prepared statements apart causes no error, but it would keep an owner
        # alive after its death, or end a live one.
        if connection.execute(_HAS_A_LOCK).fetchone():
            connection.close()
            raise StoreError(
                f"the store at {self.name} cannot be used: a new connection was given a session "
                f"that another has used. {_POOLED}"
            )
        connection.execute(_SERVER_SETTINGS)
        # The lock is a shared one, because our previous connection may still hold it: the server
        # may not yet have noticed that that connection is gone.
        connection.execute("SELECT pg_advisory_lock_shared(%s)", [self._owner])
        connection.commit()
