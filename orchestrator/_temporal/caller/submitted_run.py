"""A whole run that has been submitted to a queue, for a worker to run."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import anyio

from orchestrator._core.run import Run
from orchestrator._core.runtime import new_agent_id
from orchestrator._core.tree.cancellation import STOPPED
from orchestrator._core.tree.checkpoints import Checkpoint
from orchestrator._records.errors import ConfigError
from orchestrator._records.outcome import Cancel, Ok
from orchestrator._records.trace import Node
from orchestrator._spec.reading.agent_spec import Target
from orchestrator._spec.reading.attachments import attached
from orchestrator._spec.reading.tasks import task_preview
from orchestrator._store import calls, conversations, runs, traces
from orchestrator._store.transaction import Transaction
from orchestrator._temporal.caller.replies import reply_to
from orchestrator._temporal.client import TemporalClient
from orchestrator._temporal.messages import AgentReference, Reply, Request, plain_context
from orchestrator._temporal.tasks import StoredTask
from sandbox.embedding import in_slices


@dataclass(frozen=True)
class SubmittedRun:
    """A handle on a submitted run. Its conversation, call and workflow all have the same `id`."""

    temporal: TemporalClient
    id: str

    @classmethod
    async def create(
        cls,
        temporal: TemporalClient,
        target: Target,
        task: Any,
        run: Run,
    ) -> Self:
        assert target.callee.placement
        id, reference = new_agent_id(), AgentReference.of(target)
        context = plain_context(run.options.context or {}, reference.agent)
        given, options = attached(task), run.stored_options
        request = Request(
            id,
            reference,
            StoredTask.from_the_host(given.task),
            context,
            options=options,
            attachments=given.attachments,
            needs_hook=run.runtime.around_tool_call is not None,
        )
        posting = request.posting(task_preview(task))

        def post(transaction: Transaction) -> None:
            conversations.add(transaction, id, id, Checkpoint(reference.agent, id), options, None)
            calls.post(transaction, id, id, posting, math.inf)

        await temporal.connect()
        submitted = cls(temporal, id)
        try:
            await temporal.store.database.write(post)
            await temporal.start(id, target.callee.placement.queue)
        except BaseException:
            await submitted.withdraw()
            raise
        return submitted

    @classmethod
    async def find(cls, temporal: TemporalClient, agent: str, id: str) -> Self:
        def check(transaction: Transaction) -> None:
            conversations.check_agent(runs.root_row(transaction, id), agent)
            if not calls.listed(transaction, [id]):
                raise ConfigError(f"{id} was not submitted to a worker: `resume` it instead")

        await temporal.store.database.read(check)
        return cls(temporal, id)

    async def result(self) -> Ok | Cancel:
        database = self.temporal.store.database
        # The store is asked first, because a stored reply is still there after Temporal has
        # forgotten the workflow, and reading it needs no worker.
        if (stored := (await database.read(partial(calls.find, id=self.id))).reply) is not None:
            reply = await in_slices(Reply.decoded, stored)
        else:
            reply, _ = await reply_to(self.temporal, self.id)
        return replace(reply.outcome(), trace=await database.read(self._trace))

    async def cancel(self) -> None:
        with anyio.CancelScope(shield=True):
            if closed := await self.temporal.store.database.write(
                Reply.cancel(STOPPED).to(self.id)
            ):
                await self.temporal.cancel(self.id, taken=bool(closed.worker))

    async def withdraw(self) -> None:
        """Remove a run whose id the caller never got, so that it does not run."""
        self.temporal.store.database.write_soon(partial(conversations.remove, id=self.id))
        # If a worker has taken the call, it stops when it finds that the store no longer has it.
        await self.temporal.cancel(self.id, taken=False)

    def _trace(self, transaction: Transaction) -> Node | None:
        """Return the run's turn as one node, merged from the parts that each worker ran."""
        turns = traces.Branch(transaction, self.id).tree().children
        if not (parts := [turn for turn in turns if "worker" in turn.details]):
            return None
        whole = replace(parts[-1], parent=None, started=parts[0].started, children=[], omitted=0)
        for part in parts:
            traces.merge(part, into=whole)
        for part in parts[:-1]:
            whole.usage += part.usage
        return whole
