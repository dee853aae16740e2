"""A database connection on its own thread, which runs transactions in the order requested."""

import queue
import secrets
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeAlias, TypeVar

import anyio
from sqlalchemy import Connection, make_url
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from orchestrator._records.errors import ConfigError, StoreError
from orchestrator._store import format
from orchestrator._store.transaction import Dialect, Transaction
from sandbox.embedding import PerProcess, run_in_thread

T = TypeVar("T")
Write: TypeAlias = Callable[[Transaction], object]

_SECONDS_TO_ANSWER = 30
_IDLE_SECONDS_BEFORE_MAINTENANCE = 2


class Database:
    def __init__(self, url: str, *, create: bool) -> None:
        self.owner = secrets.randbits(63)
        self._dialects = PerProcess(
            partial(_dialect_for, url, self.owner),
            around_fork=lambda dialect: dialect.around_fork(),
            disown=lambda dialect: dialect.disown(),
        )
        self._dialect = self._dialects.get()
        self._create = create
        self._opened = False
        self._closed = False
        self._pending_writes: deque[Write] = deque()
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        """`None` ends the thread."""
        self._thread = threading.Thread(target=self._serve, name="store", daemon=True)

    @property
    def name(self) -> str:
        return self._dialect.name

    async def read(self, work: Callable[[Transaction], T]) -> T:
        return await self._run_on_thread(partial(self._transact, work, write=False))

    async def write(self, work: Callable[[Transaction], T]) -> T:
        """Run `work` in a write transaction, and return its result.

        If the wait is cancelled, the write may still happen, but never after a later write.
        """
        return await self._run_on_thread(partial(self._transact, work, write=True))

    def write_each(
        self,
        write_all: Callable[[Transaction, Sequence[T]], object],
        items: Sequence[T],
        on_done: Callable[[list[Exception | None]], None],
    ) -> None:
        """Have items written in one transaction, and do not wait.

        If `write_all` raises, it is tried on each item alone, so only the item at fault fails.
        `on_done` is called on the database's thread, with each item's error or `None`.
        """
        self._submit(lambda: on_done(self._write_each(write_all, items)))

    async def acquire(
        self, take: Callable[[Transaction], T], undo: Callable[[T, Transaction], object]
    ) -> T:
        """Run a write that takes something which the caller must give back.

        If the wait is cancelled or times out, and the write happens all the same, the caller cannot
        know. So `undo` then follows it, with its result, before any later read or write.
        """
        results: list[T] = []

        def undo_if_taken() -> None:
            if results:
                self._pending_writes.append(partial(undo, results[0]))
                self._maintain()

        try:
            await self._run_on_thread(lambda: results.append(self._transact(take, write=True)))
        except BaseException:
            self._jobs.put(undo_if_taken)
            raise
        return results[0]

    def write_soon(self, write: Write) -> None:
        """Queue a write, and do not wait for it. Any thread may call this.

        The write happens after any earlier write, and before any later read or write.
        """
        # It passes through the queue of jobs, so that it cannot overtake a write that it undoes.
        self._jobs.put(partial(self._pending_writes.append, write))
        self._jobs.put(self._maintain)

    async def close(self) -> None:
        if self._thread.is_alive() and not self._closed:
            with suppress(StoreError):
                await self._run_on_thread(self._disconnect)
            self._jobs.put(None)
        self._closed = True

    @contextmanager
    def deadline(self) -> Iterator[None]:
        """Raise `StoreError` if the block waits for the database for too long."""
        with anyio.move_on_after(_SECONDS_TO_ANSWER) as clock:
            yield
        if clock.cancelled_caught:
            raise self._failure(f"it did not answer in {_SECONDS_TO_ANSWER} s")

    async def _run_on_thread(self, work: Callable[[], T]) -> T:
        with self.deadline():
            return await run_in_thread(work, self._submit)

    def _submit(self, job: Callable[[], object]) -> None:
        if self._closed:
            raise StoreError(f"the store at {self.name} has been closed")
        if not self._thread.ident:
            try:
                self._thread.start()
            except RuntimeError as error:
                raise self._failure(str(error)) from error
        self._jobs.put(job)

    # The methods below run on the database's thread.

    def _serve(self) -> None:
        while job := self._next_job():
            job()
            del job  # an idle thread must not keep what it has written in memory

    def _next_job(self) -> Callable[[], object] | None:
        try:
            return self._jobs.get(timeout=_IDLE_SECONDS_BEFORE_MAINTENANCE)
        except queue.Empty:
            return partial(self._maintain, reconnect=True)

    def _write_each(
        self, write_all: Callable[[Transaction, Sequence[T]], object], items: Sequence[T]
    ) -> list[Exception | None]:
        is_writing = False

        def write(transaction: Transaction) -> None:
            nonlocal is_writing
            is_writing = True
            write_all(transaction, items)
            is_writing = False

        try:
            self._transact(write, write=True)
        except Exception as error:
            # A failure to begin or to commit is no item's fault, and would only come again.
            if is_writing and len(items) > 1:
                return [self._write_each(write_all, [item])[0] for item in items]
            return [error] * len(items)
        return [None] * len(items)

    def _maintain(self, *, reconnect: bool = False) -> None:
        with suppress(StoreError):
            self._write_pending()
            # Other processes treat an owner that has no connection as dead. An empty transaction
            # restores a connection that has been lost.
            if reconnect and self._opened:
                self._transact(lambda transaction: None, write=False)

    def _transact(self, work: Callable[[Transaction], T], *, write: bool) -> T:
        self._write_pending()
        with self._transaction(write) as transaction:
            return work(transaction)

    def _write_pending(self) -> None:
        while self._pending_writes:
            # Each write gets its own transaction, because two transactions that each lock several
            # keys could deadlock.
            with self._transaction(write=True) as transaction:
                self._pending_writes[0](transaction)
            self._pending_writes.popleft()

    def _disconnect(self) -> None:
        try:
            self._write_pending()
        finally:
            self._opened = False
            self._pending_writes.clear()
            with self._dialect.in_use:
                self._dialect.close()

    @contextmanager
    def _transaction(self, write: bool) -> Iterator[Transaction]:
        try:
            with self._dialect.in_use:
                if not self._opened:
                    self._open()
                with self._connection(write) as connection:
                    # The version is checked in every transaction, because a later release may
                    # migrate the store while this one is running.
                    format.known_version(connection, self.name)
                    yield Transaction(connection, self._dialect, self.owner)
        except (SQLAlchemyError, OSError, OverflowError) as error:
            # SQLAlchemy's own message would include the statement and the user's data.
            cause: Any = getattr(error, "orig", None) or error
            raise self._failure(self._dialect.explain(cause)) from cause

    @contextmanager
    def _connection(self, write: bool) -> Iterator[Connection]:
        with self._dialect.engine.begin() as connection:
            self._dialect.begin(connection, write=write)
            yield connection

    def _open(self) -> None:
        if self._create:
            self._dialect.create()
        else:
            self._dialect.check_exists()
        with self._connection(write=False) as connection:
            version = format.version_of(connection, self.name)
        if self._create:
            self._dialect.register_owner()
        elif version is None:
            raise StoreError(f"the database at {self.name} holds no store")
        if version != format.VERSIONS[-1]:
            with self._connection(write=True) as connection:
                self._dialect.lock_format(connection)
                format.version_of(connection, self.name)
                format.migrate(connection)
        self._opened = True

    def _failure(self, cause: str) -> StoreError:
        return StoreError(f"the store at {self.name} cannot be used: {cause}")


def _dialect_for(address: str, owner: int) -> Dialect:
    try:
        url = make_url(address)
    except (ArgumentError, ValueError):
        url = None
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
