"""Follows a person's decision across a queue, to learn whether its call has begun."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio
import anyio.lowlevel

from orchestrator._core.tree.approvals import call_of_request
from orchestrator._core.tree.scope import Scope
from orchestrator._records.errors import Paused, StoreError
from orchestrator._store import calls, conversations, logs
from orchestrator._store.checkpointer import checkpointer_of
from orchestrator._store.transaction import Transaction
from orchestrator._temporal.client import SECONDS_TO_STOP, TemporalClient
from sandbox.embedding import task_group

_SECONDS_BETWEEN_CHECKS = 0.2


class RemoteDecision:
    """The caller's side of a `Resumption`, for one call to a worker.

    A worker saves that a call begins before it makes the call, so the store has the last word.
    """

    def __init__(self, temporal: TemporalClient, agent: str, scope: Scope) -> None:
        self._temporal = temporal
        self._database = temporal.database
        self._agent = agent
        self._scope = scope
        self._resumption = scope.host_call.resumption

    @asynccontextmanager
    async def following(self) -> AsyncIterator[None]:
        """Send the turn to a worker in this block, which a withdrawal of the decision cancels."""
        if not self._resumption.is_open:
            yield
            return
        try:
            with self._resumption.interruptible():
                async with task_group() as tasks:
                    tasks.start_soon(self._poll)
                    yield
                    tasks.cancel_scope.cancel()
        except Paused:
            if self._resumption.is_withdrawn:  # if that came too late, the turn is cancelled
                await anyio.lowlevel.checkpoint_if_cancelled()
            raise

    async def catch_up(self) -> None:
        if self._resumption.is_open and not await self._database.read(self._is_undecided):
            self._resumption.close()
            self._scope.run.checkpointer.save_soon()

    async def take_back(self) -> bool:
        """If the call has not begun, make sure that it will not, and say so."""
        if not self._resumption.is_open:
            return False
        is_taken_back = None
        with anyio.move_on_after(SECONDS_TO_STOP, shield=True), suppress(StoreError):
            is_taken_back = await self._database.write(self._take_back)
        if is_taken_back is False:
            self._resumption.close()
            return False
        if is_taken_back is None:
            # Leaving it pending is safe, since the call's record keeps it from being made twice.
            self._database.write_soon(self._take_back)
        await self._temporal.cancel(self._scope.id, taken=False)
        return True

    async def _poll(self) -> None:
        while self._resumption.is_open:
            await anyio.sleep(_SECONDS_BETWEEN_CHECKS)
            with suppress(StoreError):
                await self.catch_up()

    def _take_back(self, transaction: Transaction) -> bool:
        # With this lock the worker cannot save between the check and the loss of its claim.
        conversations.find(transaction, self._agent, lock=True)
        if is_undecided := self._is_undecided(transaction):
            calls.take_over(transaction, self._agent)
            calls.remove(transaction, self._scope.id)
        return is_undecided

    def _is_undecided(self, transaction: Transaction) -> bool:
        run = checkpointer_of(self._scope.run).root_id(self._scope.top_id)
        call = call_of_request(self._resumption.request)
        return self._resumption.has_arrived or logs.is_undecided(transaction, run, call)
