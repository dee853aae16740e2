"""A root run that a worker has, or will have."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import anyio

from orchestrator._definitions.errors import ConfigError
from orchestrator._definitions.outcome import Outcome
from orchestrator._definitions.plan import Target
from orchestrator._definitions.saved import SavedStep, Terms
from orchestrator._definitions.trace import Node
from orchestrator._delegating.caller import as_shown, new_id
from orchestrator._delegating.jobs import STOPPED
from orchestrator._remote.messages import Reply, Request, Who, plain_context
from orchestrator._remote.replies import reply_to
from orchestrator._remote.tasks import Task
from orchestrator._remote.temporal import Temporal
from orchestrator._store import calls, conversations, runs, traces
from orchestrator._store.transaction import Transaction


@dataclass(frozen=True)
class Submitted:
    """Its id is that of the conversation, of the call and of the workflow."""

    temporal: Temporal
    id: str

    @classmethod
    async def create(
        cls, temporal: Temporal, target: Target, task: Any, terms: Terms, context: Mapping[str, Any]
    ) -> Self:
        assert target.site.placement
        id, who = new_id(), Who.of(target)
        context = plain_context(context, who.agent)
        request = Request(id, who, Task.from_the_host(task), context, terms=terms)
        posting = request.posting(as_shown(task))

        def post(transaction: Transaction) -> None:
            conversations.add(transaction, id, id, SavedStep(who.agent, id), terms, None)
            calls.post(transaction, id, id, posting, math.inf)

        await temporal.connect()
        try:
            await temporal.store.database.write(post)
            await temporal.start(id, target.site.placement.queue)
        except BaseException:  # nobody will learn its id, so it must not run
            temporal.store.database.owe(partial(conversations.remove, id=id))
            raise
        return cls(temporal, id)

    @classmethod
    async def find(cls, temporal: Temporal, agent: str, id: str) -> Self:
        def check(transaction: Transaction) -> None:
            conversations.check_agent(runs.root_row(transaction, id), agent)
            if not calls.listed(transaction, [id]):
                raise ConfigError(f"{id} was not submitted to a worker: `resume` it instead")

        await temporal.store.database.read(check)
        return cls(temporal, id)

    async def result(self) -> Outcome:
        database = self.temporal.store.database
        # A reply outlasts Temporal's memory of the workflow, and needs no worker.
        if (stored := (await database.read(partial(calls.find, id=self.id))).reply) is not None:
            reply = Reply.decoded(stored)
        else:
            reply, _ = await reply_to(self.temporal, self.id)
        return replace(reply.outcome(), trace=await database.read(self._trace))

    async def cancel(self) -> None:
        with anyio.CancelScope(shield=True):
            if closed := await self.temporal.store.database.write(
                Reply.cancel(STOPPED).to(self.id)
            ):
                await self.temporal.cancel(self.id, taken=bool(closed.worker))

    def _trace(self, transaction: Transaction) -> Node | None:
        """Its one turn, however many workers had a part in it."""
        turns = traces.Branch(transaction, self.id).tree().children
        if not (parts := [turn for turn in turns if "worker" in turn.details]):
            return None
        whole = replace(parts[-1], parent=None, started=parts[0].started, children=[], omitted=0)
        for part in parts:
            traces.merge(part, into=whole)
        for part in parts[:-1]:
            whole.usage += part.usage
        return whole
