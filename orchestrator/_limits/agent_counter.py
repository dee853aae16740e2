"""Holds a tree to `max_tree_agents`."""

from orchestrator._records.errors import CancelCall
from orchestrator._records.reason import Reason


class AgentCounter:
    """Counts the sub-agents that are started in one turn of a root agent, at any depth."""

    def __init__(self, turn_id: str = "", root_id: str = "") -> None:
        self.turn_id = turn_id
        self.root_id = root_id
        self.started = 0

    async def admit(self, allowed: int | None) -> None:
        if (started := await self._take(allowed)) is not None:
            message = (
                f"This run has started {started:,} agents, of max_tree_agents {allowed}. "
                "Carry on with what you have."
            )
            raise CancelCall(
                Reason("budget_exceeded", message, "max_tree_agents", allowed, started)
            )

    def release(self) -> None:
        """Take back the count of an agent that did not start after all."""
        self.started -= 1

    async def _take(self, allowed: int | None) -> int | None:
        """Count one more agent and return `None`. If that would be too many, return the count."""
        if allowed is not None and self.started >= allowed:
            return self.started
        self.started += 1
        return None
