"""Chooses a runtime's plug-ins. Their libraries are imported only if they are asked for."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NoReturn, cast

from orchestrator._core.runtime import PlugIns, Runtime
from orchestrator._core.tree.listeners import Listeners
from orchestrator._core.tree.protocols import MemoryStorage, Storage, TaskQueues
from orchestrator._core.tree.scope import OnApproval, Scope
from orchestrator._interop.adapters import conversation_class
from orchestrator._interop.toolsets import Toolsets
from orchestrator._limits.tree_limits import TurnCounter
from orchestrator._records.errors import ConfigError
from orchestrator._records.secrets import Secrets
from orchestrator._spec.declarations.tools import ToolHook
from orchestrator._spec.reading.agent_spec import AgentSpec, Target

if TYPE_CHECKING:
    from orchestrator._store.store import Store
    from orchestrator._temporal.caller.queues import TemporalQueues


def create_runtime(
    store: str | None,
    temporal: str | None,
    listeners: Listeners,
    request_bounds: Mapping[str, int | None],
    on_approval: OnApproval | None,
    around_tool_call: ToolHook | None,
    max_idle_memory: float,
    secrets: Secrets,
) -> Runtime:
    needs = {"needs_hook": around_tool_call is not None, "needs_secrets": bool(secrets)}
    storage, queues = _servers(store, temporal, needs)
    plug_ins = PlugIns(storage, queues, conversation_class, Toolsets)
    return Runtime(
        plug_ins, listeners, request_bounds, on_approval, around_tool_call, max_idle_memory, secrets
    )


def _servers(
    store: str | None, temporal: str | None, needs: Mapping[str, bool]
) -> tuple[Storage, TaskQueues]:
    if store is None:
        if temporal is not None:
            raise ConfigError("Temporal needs a store too: the one that the workers were given")
        return MemoryStorage(), _NoQueues()
    from orchestrator._store.store import Store

    storage = Store(store)
    if temporal is None:
        return storage, _NoQueues()
    from orchestrator._temporal.caller.queues import TemporalQueues

    return storage, TemporalQueues(temporal, storage, needs)


def require_store(runtime: Runtime, method: str) -> "Store":
    if isinstance(runtime.storage, MemoryStorage):
        raise ConfigError(f'{method} needs a store: Orchestrator(store="sqlite:///agents.db")')
    return cast("Store", runtime.storage)


def temporal_of(runtime: Runtime) -> "TemporalQueues | None":
    return None if isinstance(runtime.queues, _NoQueues) else cast("TemporalQueues", runtime.queues)


def require_temporal(runtime: Runtime, agent: str) -> "TemporalQueues":
    return temporal_of(runtime) or _refuse_queue(agent)


class _NoQueues:
    """Takes the place of Temporal where there is none, and refuses every agent that needs it."""

    async def open(self) -> None:
        pass

    def check(self, root: AgentSpec) -> None:
        for spec in root.reachable():
            for sub_agent in spec.sub_agents.values():
                if sub_agent.placement:
                    _refuse_queue(sub_agent.name)

    def turn_counter(self, turn_id: str, root_id: str) -> TurnCounter:
        return TurnCounter(turn_id, root_id)

    def create_agent(
        self, target: Target, id: str, context: Mapping[str, Any], scope: Scope, long_lived: bool
    ) -> NoReturn:
        _refuse_queue(target.callee.name)


def _refuse_queue(agent: str) -> NoReturn:
    raise ConfigError(
        f'{agent} is to run on a queue, which needs Orchestrator(temporal="HOST:PORT", store=URL), '
        "or the command's --temporal and --store"
    )
