"""One connection, on a thread of its own, that runs transactions in the order asked for."""

import queue
import secrets
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeAlias, TypeVar

import anyio
from sqlalchemy import Connection
from sqlalchemy.exc import SQLAlchemyError

from orchestrator._records.errors import StoreError
from orchestrator._store import format
from orchestrator._store.dialect import dialect_for
from orchestrator._store.transaction import Transaction
from sandbox.embedding import run_in_thread

T = TypeVar("T")
Write: TypeAlias = Callable[[Transaction], object]

_SECONDS_TO_ANSWER = 30
_SECONDS_BETWEEN_CHORES = 2


class Database:
    def __init__(self, url: str, *, create: bool) -> None:
        self.owner = secrets.randbits(63)
        self._dialect = dialect_for(url, self.owner)
        self._create = create
        self._opened = False
        self._closed = False
        self._owed: deque[Write] = deque()
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="store", daemon=True)

    @property
    def name(self) -> str:
        return self._dialect.name

    async def read(self, work: Callable[[Transaction], T]) -> T:
        return await self._ask(partial(self._transact, work, write=False))

    async def write(self, work: Callable[[Transaction], T]) -> T:
        """If the wait is cancelled, it may be written all the same, but not after a later write."""
        return await self._ask(partial(self._transact, work, write=True))

    def owe(self, write: Write) -> None:
        """Write this as soon as can be, and before any later read. It suits any thread."""
        self._owed.append(write)
        self._jobs.put(self._do_chores)

    async def settle(self) -> None:
        """Give what is owed a chance. What cannot be written now stays owed."""
        with anyio.CancelScope(shield=True), suppress(StoreError):
            await self._ask(self._pay)

    async def close(self) -> None:
        if self._thread.is_alive() and not self._closed:
            with suppress(StoreError):
                await self._ask(self._leave)
            self._jobs.put(None)
        self._closed = True

    async def _ask(self, work: Callable[[], T]) -> T:
        if self._closed:
            raise StoreError(f"the store at {self.name} has been closed")
        if not self._thread.ident:
            self._thread.start()
        with anyio.move_on_after(_SECONDS_TO_ANSWER):
            return await run_in_thread(work, self._jobs.put)
        raise self._failure(f"it did not answer in {_SECONDS_TO_ANSWER} s")

    # The rest runs on the thread.

    def _serve(self) -> None:
        while True:
            try:
                job = self._jobs.get(timeout=_SECONDS_BETWEEN_CHORES)
            except queue.Empty:
                job = partial(self._do_chores, reconnect=True)
            if job is None:
                return
            job()

    def _do_chores(self, *, reconnect: bool = False) -> None:
        with suppress(StoreError):
            self._pay()
            if reconnect and self._opened:  # to others, an owner with no connection is dead
                self._transact(lambda transaction: None, write=False)

    def _transact(self, work: Callable[[Transaction], T], *, write: bool) -> T:
        self._pay()
        with self._transaction(write) as transaction:
            return work(transaction)

    def _pay(self) -> None:
        while self._owed:
            # One by one, as two transactions that each lock several keys could deadlock.
            with self._transaction(write=True) as transaction:
                self._owed[0](transaction)
            self._owed.popleft()

    def _leave(self) -> None:
        try:
            self._pay()
        finally:
            self._opened = False
            self._owed.clear()
            self._dialect.leave()

    @contextmanager
    def _transaction(self, write: bool) -> Iterator[Transaction]:
        try:
            if not self._opened:
                self._open()
            with self._connection(write) as connection:
                # Every time, since a later release may migrate it while this one runs.
                format.known_version(connection, self.name)
                yield Transaction(connection, self._dialect, self.owner)
        except (SQLAlchemyError, OSError, OverflowError) as error:
            # The driver's own message, which has no statement and none of the user's data.
            cause: Any = getattr(error, "orig", None) or error
            raise self._failure(str(cause).strip().partition("\n")[0]) from cause

    @contextmanager
    def _connection(self, write: bool) -> Iterator[Connection]:
        with self._dialect.engine.begin() as connection:
            self._dialect.begin(connection, write=write)
            yield connection

    def _open(self) -> None:
        if not self._create:
            self._dialect.check_exists()
        with self._connection(write=False) as connection:
            version = format.version_of(connection, self.name)
        if self._create:
            self._dialect.arrive()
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
