"""What delegation needs from the layers above: agents to give turns to, and a place to write."""

from collections.abc import Callable, Coroutine, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from orchestrator._definitions.plan import Plan, Target
from orchestrator._delegating.ledger import Ledger

if TYPE_CHECKING:
    from orchestrator._delegating.frame import Frame


@dataclass(frozen=True)
class Standing:
    """What an agent inherits from the line of callers above it."""

    context: Mapping[str, Any]
    depth: int = -1
    """The host's, so that a root agent's is 0."""
    max_depth: int | None = None
    max_tree_agents: int | None = None
    top: str = ""
    """The id of the highest conversation above it in this process, if there is one."""

    def below(self, plan: Plan, context: Mapping[str, Any]) -> "Standing":
        def tightened(name: str) -> int | None:
            # A sub-agent's mere default must not undo a limit that the root has raised.
            applies = self.depth < 0 or name in plan.own_settings
            limits = (getattr(self, name), getattr(plan.config, name) if applies else None)
            return min((limit for limit in limits if limit is not None), default=None)

        return replace(
            self,
            context=context,
            depth=self.depth + 1,
            max_depth=tightened("max_depth"),
            max_tree_agents=tightened("max_tree_agents"),
        )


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

    async def restore(self, frame: "Frame") -> None:
        """Take up whatever the store has under this id."""

    async def turn(self, task: Any, frame: "Frame", *, last: bool) -> Any:
        """Give the turn's value, or raise `Refusal`."""

    async def rest(self) -> None:
        """It is idle, and may give up what it can get back unnoticed."""

    async def close(self) -> None: ...


Start: TypeAlias = Callable[[Target, Standing, str], Callee]
"""Makes an agent that has the given id."""


Spawn: TypeAlias = Callable[[Callable[[], Coroutine[Any, Any, None]]], None]
"""Starts a task that the orchestrator owns."""


class Journal(Protocol):
    """Where the work of one start by the host is written down."""

    def note(self, frame: "Frame") -> None:
        """This frame's node or ledgers have changed. It does not block, and suits any thread."""

    def erase(self, frame: "Frame") -> None:
        """This frame's node only stood in for another."""

    def disown(self, id: str) -> None:
        """This long-lived agent has ended between its starter's steps."""

    async def save(self) -> None:
        """Write all that has been noted, in one transaction."""

    def save_soon(self, spawn: Spawn) -> None:
        """Without waiting for it, and from any thread."""

    async def refresh(self, ledgers: Iterable[Ledger]) -> None:
        """Learn what other processes have spent against these."""

    async def release(self) -> None:
        """Give up its conversations, so that another may resume them."""
