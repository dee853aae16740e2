"""The dialect for SQLite, whose store is a file that the processes of one machine can share."""

import fcntl
import os
import threading
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from sqlalchemy import URL, Connection, create_engine, event
from sqlalchemy.dialects.sqlite import insert

from orchestrator._records.errors import StoreError
from orchestrator._store.transaction import Dialect
from sandbox.embedding import PerProcess

_SECONDS_TO_WAIT_FOR_A_WRITER = 20
_creating = PerProcess(threading.Lock)


class Sqlite(Dialect):
    def __init__(self, url: URL, owner: int) -> None:
        self._file = Path(url.database or "").expanduser().resolve()
        self._owners = self._file.with_name(f"{self._file.name}-owners")
        self._mine = self._owners / str(owner)
        self._lock_file: TextIO | None = None
        self.in_use = threading.RLock()
        self.insert = insert
        self.name = str(self._file)
        self.engine = create_engine(
            URL.create("sqlite", database=self.name),
            paramstyle="named",
            connect_args={"timeout": _SECONDS_TO_WAIT_FOR_A_WRITER, "isolation_level": None},
        )
        event.listen(self.engine, "connect", _configure)

    def check_exists(self) -> None:
        if not self._file.exists():
            raise StoreError(f"there is no store at {self.name}")

    def create(self) -> None:
        # SQLite gives its side files the mode of this one. Closing a file drops all the process's
        # locks on it, so no other thread may get to open it in between.
        with _creating.get(), suppress(FileExistsError):
            self._file.touch(mode=0o600, exist_ok=False)

    def register_owner(self) -> None:
        self._owners.mkdir(mode=0o700, exist_ok=True)
        with ExitStack() as alone:
            # Processes register one at a time, for two reasons. A new owner's file is briefly
            # unlocked, so another process could delete it as stale. And setting WAL mode fails,
            # instead of waiting, if the database is busy.
            folder = os.open(self._owners, os.O_RDONLY)
            alone.callback(os.close, folder)
            fcntl.flock(folder, fcntl.LOCK_EX)
            for file in self._owners.iterdir():
                if not _is_held(file):
                    file.unlink(missing_ok=True)
            with self.engine.connect() as connection:
                connection.exec_driver_sql("PRAGMA journal_mode = WAL")
            self.disown()
            self._lock_file = self._mine.open("w")
            fcntl.flock(self._lock_file, fcntl.LOCK_EX)

    def close(self) -> None:
        super().close()
        if self._lock_file:
            self._mine.unlink(missing_ok=True)
        self.disown()

    @contextmanager
    def around_fork(self) -> Iterator[None]:
        # No connection may be open at a fork. SQLite remembers the file locks of the whole process,
        # so the child's own connections would rely on locks that only the parent holds, and their
        # writes could be lost. The next transaction connects again.
        with self.in_use:
            self.engine.dispose()
            yield

    def disown(self) -> None:
        if self._lock_file:
            self._lock_file.close()
            self._lock_file = None

    def live_owners(self, connection: Connection, owners: Collection[int]) -> set[int]:
        return {owner for owner in owners if _is_held(self._owners / str(owner))}

    def begin(self, connection: Connection, *, write: bool) -> None:
        # SQLite would go on writing to a file that has been deleted, and all of that would be lost.
        if write and not self._file.exists():
            raise StoreError(f"the store at {self.name} has been removed while it was in use")
        # A writer takes the write lock at the start. A transaction that began as a reader would
        # fail at its first write, without waiting, if another had written in the meantime.
        connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")


def _configure(connection: Any, _: object) -> None:
    with closing(connection.cursor()) as cursor:
        cursor.execute("PRAGMA foreign_keys = ON")
        cursor.execute("PRAGMA synchronous = FULL")


def _is_held(file: Path) -> bool:
    try:
        with file.open() as opened:
            fcntl.flock(opened, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
