"""The `TaskQueues` plug-in, which starts sub-agents and whole runs on queues."""

import math
from collections.abc import Mapping
from typing import Any

from orchestrator._core.run import Run
from orchestrator._core.runtime import new_agent_id
from orchestrator._core.tree.checkpoints import Checkpoint
from orchestrator._core.tree.scope import Scope
from orchestrator._limits.tree_limits import TurnCounter
from orchestrator._records.errors import ConfigError
from orchestrator._spec.reading.agent_spec import AgentSpec, Target
from orchestrator._spec.reading.attachments import attached
from orchestrator._spec.reading.tasks import task_preview
from orchestrator._store import calls, conversations, runs
from orchestrator._store.counters import StoredTurnCounter
from orchestrator._store.store import Store
from orchestrator._store.transaction import Transaction
from orchestrator._temporal.caller.remote_agent import RemoteAgent
from orchestrator._temporal.caller.submitted_run import SubmittedRun
from orchestrator._temporal.client import TemporalClient
from orchestrator._temporal.messages import (
    AgentReference,
    CallRequest,
    StoredTask,
    plain_context,
)
from orchestrator._temporal.sent_events import EventReceiver


class TemporalQueues:
    def __init__(self, address: str, store: Store, needs: Mapping[str, Any]) -> None:
        """`needs` has the fields of each `Request` that say what a worker must have too."""
        self._needs = needs
        self.client = TemporalClient(address, store.database)
        self._events = EventReceiver(store.database)

    async def open(self) -> None:
        await self.client.connect()

    def check(self, root: AgentSpec) -> None:
        """Any queue may be named. A call to one that nobody serves waits until its deadline."""

    def turn_counter(self, turn_id: str, root_id: str) -> TurnCounter:
        return StoredTurnCounter(self.client.database, turn_id, root_id)

    def create_agent(
        self, target: Target, id: str, context: Mapping[str, Any], scope: Scope, long_lived: bool
    ) -> RemoteAgent:
        return RemoteAgent(
            self.client, self._events, target, id, context, scope, long_lived, self._needs
        )

    async def submit(self, run: Run, target: Target, task: Any) -> SubmittedRun:
        assert target.callee.placement
        id, reference = new_agent_id(), AgentReference.of(target)
        given, options = attached(task), run.stored_options
        posting = await CallRequest(
            id,
            reference,
            StoredTask.from_the_host(given.task),
            plain_context(run.options.context or {}, reference.agent),
            options=options,
            attachments=given.attachments,
            **self._needs,
        ).posting(task_preview(task))

        def post(transaction: Transaction) -> None:
            first = Checkpoint(reference.agent, id)
            conversations.add(transaction, [conversations.New(id, id, first, options, None)])
            calls.post(transaction, id, id, posting, math.inf)

        await self.client.connect()
        submitted = SubmittedRun(self.client, id)
        try:
            await self.client.database.write(post)
            await self.client.start(id, target.callee.placement.queue)
        except BaseException:
            await submitted.withdraw()
            raise
        return submitted

    async def attach(self, target: Target, id: str) -> SubmittedRun:
        def check(transaction: Transaction) -> None:
            conversations.check_agent(runs.root_row(transaction, id), target.spec.name)
            if not calls.listed(transaction, [id]):
                raise ConfigError(f"{id} was not submitted to a worker: `resume` it instead")

        await self.client.database.read(check)
        return SubmittedRun(self.client, id)
