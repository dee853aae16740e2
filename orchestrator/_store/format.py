"""Checks the version of a store's format, and migrates an older store."""

import threading
from pathlib import Path

from sqlalchemy import Connection, inspect

from orchestrator._records.errors import StoreError
from sandbox.embedding import PerProcess

VERSIONS = ("1", "2", "3")
"""The revision ids of the migrations. The last is the format that this release writes."""
VERSION_TABLE = "orchestrator_alembic_version"

_VERSION = f"SELECT version_num FROM {VERSION_TABLE}"
_migrating = PerProcess(threading.Lock)  # Alembic keeps its context in globals


def version_of(connection: Connection, store: str) -> str | None:
    """Return the format's version, or `None` if the database holds no store yet."""
    has_one = inspect(connection).has_table(VERSION_TABLE)
    return known_version(connection, store) if has_one else None


def known_version(connection: Connection, store: str) -> str | None:
    """Read the version table, and raise `StoreError` if this release does not know the format."""
    version: str | None = connection.exec_driver_sql(_VERSION).scalar()
    if version is not None and version not in VERSIONS:
        raise StoreError(
            f"the store at {store} has format {version!r}, which is newer than this release's "
            f"({VERSIONS[-1]}). It was left untouched: upgrade this package."
        )
    return version


def migrate(connection: Connection) -> None:
    # Alembic is imported late, because it is slow to load and seldom needed.
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    scripts = str(Path(__file__).with_name("migrations"))
    config.set_main_option("script_location", scripts.replace("%", "%%"))
    with _migrating.get():
        command.upgrade(config, VERSIONS[-1])
