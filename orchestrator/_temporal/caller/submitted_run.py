"""A whole run that has been submitted to a queue, for a worker to run."""

from dataclasses import dataclass, replace
from functools import partial

import anyio

from orchestrator._core.tree.cancellation import STOPPED
from orchestrator._records.outcome import Cancel, Ok
from orchestrator._records.trace import Node
from orchestrator._store import calls, conversations, traces
from orchestrator._store.transaction import Transaction
from orchestrator._temporal.client import TemporalClient
from orchestrator._temporal.messages import (
    Reply,
    decoded,
)


@dataclass(frozen=True)
class SubmittedRun:
    """A handle on a submitted run. Its conversation, call and workflow all have the same `id`."""

    temporal: TemporalClient
    id: str

    async def result(self) -> Ok | Cancel:
        database = self.temporal.database
        # The store is asked first, because a stored reply is still there after Temporal has
        # forgotten the workflow, and reading it needs no worker.
        if (stored := (await database.read(partial(calls.find, id=self.id))).reply) is not None:
            reply = await decoded(stored, Reply)
        else:
            reply, _ = await self.temporal.reply_to(self.id)
        return replace(reply.outcome(), trace=await database.read(self._trace))

    async def cancel(self) -> None:
        with anyio.CancelScope(shield=True):
            if closed := await self.temporal.database.write(
                await Reply.cancel(STOPPED).to(self.id)
            ):
                await self.temporal.cancel(self.id, taken=bool(closed.worker))

    async def withdraw(self) -> None:
        """Remove a run whose id the caller never got, so that it does not run."""
        self.temporal.database.write_soon(partial(conversations.remove, id=self.id))
        # If a worker has taken the call, it stops when it finds that the store no longer has it.
        await self.temporal.cancel(self.id, taken=False)

    def _trace(self, transaction: Transaction) -> Node | None:
        """Return the run's turn as one node, merged from the parts that each worker ran."""
        turns = traces.tree_below(transaction, self.id).children
        if not (parts := [turn for turn in turns if "worker" in turn.details]):
            return None
        whole = replace(parts[-1], parent=None, started=parts[0].started, children=[], omitted=0)
        for part in parts:
            traces.merge(part, into=whole)
        for part in parts[:-1]:
            whole.usage += part.usage
        return whole
