"""What an orchestrator's conversations share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from orchestrator._core.code.idle_guests import IdleGuests, KeptSandboxes
from orchestrator._core.requests.model_pool import ModelPool
from orchestrator._core.tools.tool_servers import ToolServers
from orchestrator._core.tree.protocols import AgentFactory
from orchestrator._spec.declarations.tools import ToolHook
from orchestrator._spec.reading.agent_spec import AgentSpec


class ConversationToolsets(Protocol):
    """The toolsets of one conversation, whose functions can change from one step to the next."""

    async def filled_in(self, spec: AgentSpec) -> AgentSpec:
        """Return the spec with the functions that its toolsets offer now."""

    async def close(self) -> None: ...


@dataclass(frozen=True)
class ConversationServices:
    agents: AgentFactory
    models: ModelPool
    tool_servers: ToolServers
    toolsets_for: Callable[[Mapping[str, Any], str], ConversationToolsets]
    """Is given a conversation's context and its id."""
    hook: ToolHook | None
    idle_guests: IdleGuests
    kept_sandboxes: KeptSandboxes
