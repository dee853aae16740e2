"""What the core needs from a running agent, and from its two plug-ins: storage and task queues."""

from collections.abc import Collection, Mapping
from typing import Any, Protocol

from orchestrator._core.tree.cancellation import Spawn
from orchestrator._core.tree.checkpoints import Checkpointer, StoredOptions
from orchestrator._core.tree.scope import Scope, StartedAgent
from orchestrator._limits.rate_limiter import MemoryRateCounters, RateCounters
from orchestrator._limits.tree_limits import TurnCounter
from orchestrator._spec.reading.agent_spec import AgentSpec, Target
from orchestrator._spec.reading.attachments import Attachments


class RunningAgent(StartedAgent, Protocol):
    """An agent that has started: a `Conversation`, or a stand-in for one in another process."""

    is_paused: bool
    """Whether it is part of a tree that waits for a person. Its idle timeout does not run then."""

    async def open(self, scope: Scope) -> None:
        """Get a long-lived agent ready for its first message."""

    def attach(self, attachments: Attachments) -> None:
        """Give a long-lived agent inputs and files, before its next turn."""

    async def take_turn(self, task: Any, scope: Scope) -> Any:
        """Work on a task, and return the answer or raise `CancelCall`."""

    def set_paused(self, is_paused: bool) -> None:
        """Set `is_paused`, also for the agents below it."""

    async def park(self) -> None:
        """Stop its guest while it is idle or paused. That guest may then be evicted."""

    def leave_sandboxes(self) -> None:
        """Have the guests of its paused tree outlive `aclose`, for whoever resumes it here."""

    async def aclose(self) -> None:
        """End its process and its sub-agents."""


class AgentFactory(Protocol):
    """Starts agents, in this process or on their queues."""

    def create_agent(
        self,
        target: Target,
        stored_id: str | None,
        context: Mapping[str, Any],
        caller: Scope,
        long_lived: bool,
    ) -> RunningAgent:
        """Create an agent, which has a new id unless it is to be restored from `stored_id`."""

    def begin_tree(self, root: RunningAgent, turn_id: str) -> TurnCounter:
        """Check that a root agent's tree can be run, and make the counter for its turn."""


class Storage(Protocol):
    """Where a runtime keeps what has to outlast a call."""

    @property
    def rate_counters(self) -> RateCounters: ...

    async def open(self) -> None:
        """Raise now if the storage cannot be used."""

    def checkpointer(self, options: StoredOptions, part_of: str, spawn: Spawn) -> Checkpointer:
        """Make the checkpointer for a run. See `Run` for the meaning of `part_of`."""

    def freeze(self) -> None:
        """Keep each conversation as it is now, so that its turn can resume after this shutdown."""

    async def deleted_among(self, ids: Collection[str]) -> Collection[str]:
        """Return those of these conversations that have been deleted, by any process."""

    async def close(self) -> None: ...


class MemoryStorage:
    """The storage of a runtime that keeps nothing beyond its own process."""

    def __init__(self) -> None:
        self.rate_counters = MemoryRateCounters()

    async def open(self) -> None:
        pass

    def checkpointer(self, options: StoredOptions, part_of: str, spawn: Spawn) -> Checkpointer:
        return Checkpointer()

    def freeze(self) -> None:
        pass

    async def deleted_among(self, ids: Collection[str]) -> Collection[str]:
        return ()

    async def close(self) -> None:
        pass


class TaskQueues(Protocol):
    """Runs the agents that have been given a queue, in other processes."""

    async def open(self) -> None:
        """Raise now if the queues cannot be used."""

    def check(self, root: AgentSpec) -> None:
        """Raise `ConfigError` if an agent below `root` has a queue that cannot be reached."""

    def turn_counter(self, turn_id: str, root_id: str) -> TurnCounter:
        """Make the counter for a root agent's turn. It must count agents wherever they start."""

    def create_agent(
        self, target: Target, id: str, context: Mapping[str, Any], scope: Scope, long_lived: bool
    ) -> RunningAgent:
        """Make the stand-in for an agent that another process is to run."""
