from orchestrator._definitions.errors import Refusal
from orchestrator._definitions.reason import Reason


class Headcount:
    """The sub-agents started in one turn of a root agent."""

    def __init__(self, turn: str = "", root: str = "") -> None:
        self.turn = turn
        self.root = root
        self._started = 0

    async def admit(self, allowed: int | None) -> None:
        if (started := await self._take(allowed)) is not None:
            message = (
                f"This run has started {started:,} agents, of max_tree_agents {allowed}. "
                "Carry on with what you have."
            )
            raise Refusal(Reason("budget_exceeded", message, "max_tree_agents", allowed, started))

    def release(self) -> None:
        """For an agent that was counted and then did not start."""
        self._started -= 1

    async def _take(self, allowed: int | None) -> int | None:
        """Count one more; or, if that would be too many, give the count."""
        if allowed is not None and self._started >= allowed:
            return self._started
        self._started += 1
        return None
