"""The `TaskQueues` plug-in."""

from collections.abc import Mapping
from typing import Any

from orchestrator._core.run import Run
from orchestrator._core.tree.scope import Scope
from orchestrator._limits.tree_limits import AgentCounter
from orchestrator._spec.reading.agent_spec import AgentSpec, Target
from orchestrator._store.ledgers import StoredAgentCounter
from orchestrator._store.store import Store
from orchestrator._temporal.caller.event_receiver import EventReceiver
from orchestrator._temporal.caller.remote_agent import RemoteAgent
from orchestrator._temporal.caller.submitted_run import SubmittedRun
from orchestrator._temporal.client import TemporalClient


class TemporalQueues:
    def __init__(self, address: str, store: Store, *, needs_hook: bool) -> None:
        self._needs_hook = needs_hook
        self.client = TemporalClient(address, store)
        self._events = EventReceiver(store.database)

    async def open(self) -> None:
        await self.client.connect()

    def check(self, root: AgentSpec) -> None:
        """Any queue may be named. A call to one that nobody serves waits until its deadline."""

    def agent_counter(self, turn_id: str, root_id: str) -> AgentCounter:
        return StoredAgentCounter(self.client.store.database, turn_id, root_id)

    def create_agent(
        self, target: Target, id: str, context: Mapping[str, Any], scope: Scope, long_lived: bool
    ) -> RemoteAgent:
        return RemoteAgent(
            self.client, self._events, target, id, context, scope, long_lived, self._needs_hook
        )

    async def submit(self, run: Run, target: Target, task: Any) -> SubmittedRun:
        return await SubmittedRun.create(self.client, target, task, run)

    async def attach(self, target: Target, id: str) -> SubmittedRun:
        return await SubmittedRun.find(self.client, target.spec.name, id)
