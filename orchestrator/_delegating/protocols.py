"""What delegation needs from the runtime: a way to start agents and to give them turns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from orchestrator._definitions.plan import Plan, Target
from orchestrator._delegating.frame import Frame


@dataclass(frozen=True)
class Standing:
    """What an agent inherits from the line of callers above it."""

    context: Mapping[str, Any]
    depth: int = -1
    """The host's, so that a root agent's is 0."""
    max_depth: int | None = None
    max_tree_agents: int | None = None

    def below(self, plan: Plan, context: Mapping[str, Any]) -> "Standing":
        def tightened(name: str) -> int | None:
            # A sub-agent's mere default must not undo a limit that the root has raised.
            applies = self.depth < 0 or name in plan.own_settings
            limits = (getattr(self, name), getattr(plan.config, name) if applies else None)
            return min((limit for limit in limits if limit is not None), default=None)

        depth = self.depth + 1
        return Standing(context, depth, tightened("max_depth"), tightened("max_tree_agents"))


@dataclass(frozen=True)
class Script:
    """A task that is code from the host, to be run with the agent's rights."""

    code: str
    inputs: Mapping[str, Any] | None
    guarded: bool = True
    """False only for our own code, which copies a variable in or out."""


class Callee(Protocol):
    id: str
    plan: Plan

    async def turn(self, task: Any, frame: Frame, *, last: bool) -> Any:
        """Give the turn's value, or raise `Refusal`."""

    async def rest(self) -> None:
        """It is idle, and may give up what it can get back unnoticed."""

    async def close(self) -> None: ...


Start: TypeAlias = Callable[[Target, Standing], Callee]
