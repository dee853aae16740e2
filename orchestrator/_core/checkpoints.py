"""What the core hands to a store, so that a conversation can go on in another process."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from orchestrator._limits.ledger import Ledger
from orchestrator._records.trace import Node
from orchestrator._spec.agent_spec import Target
from orchestrator._spec.attachments import NO_ATTACHMENTS, Attachments
from sandbox.embedding import Session, Variables

if TYPE_CHECKING:
    from pydantic_ai.messages import ModelMessage

    from orchestrator._core.conversation import Conversation
    from orchestrator._core.scope import Scope


@dataclass
class TurnProgress:
    """How far a turn has come. The names of these fields are part of the stored format."""

    key: str
    """The turn's id, which stays the same if the turn moves to another process."""
    node: str
    """The id of the turn's node in the trace."""
    by_model: bool = False
    """Whether a model has been given the task."""
    reported: int = 0
    """How many of the node's children the model has been told about."""
    iterations: int = 0
    failures: int = 0
    ended: bool = False


@dataclass(frozen=True)
class Checkpoint:
    """All that a conversation needs in order to go on from one point."""

    agent: str
    top_id: str
    """The id of the highest conversation above it in the same process, or else its own."""
    messages: "list[ModelMessage]" = field(default_factory=list)
    variables: Variables | None = None
    sub_agents: dict[str, str] = field(default_factory=dict)
    """Maps the id of each long-lived sub-agent to the name under which it is listed."""
    progress: TurnProgress | None = None
    files: dict[str, bytes] | None = None
    """The files in its working folder, if it has one."""
    lasting: Attachments = NO_ATTACHMENTS
    """What it was started with, and gets again whenever its variables are cleared."""


@dataclass(frozen=True)
class StoredOptions:
    """What a run was started with. The names of these fields are part of the stored format."""

    keywords: dict[str, Any]
    account: str
    """The key of the ledger for the run's budget."""
    one_call: bool
    """Whether the host makes only one call, as with `execute`."""


class Checkpointer:
    """Writes down what one run does. The `record` methods only take notes, for the next `save`.

    This class itself does nothing, and serves the runs that have no store. A store subclasses it.
    """

    def record_scope(self, scope: "Scope") -> None:
        """Note that a scope's node or ledgers have changed. Any thread may call this."""

    def record_conversation(self, conversation: "Conversation") -> None:
        """Note a conversation as it is now."""

    def record_queued(
        self, scope: "Scope", target: Target, task: Any, receiver_id: str
    ) -> AbstractContextManager[None]:
        """Note a message for as long as it waits in a mailbox, so that a crash cannot hide it."""
        return nullcontext()

    def record_refund(self, ledgers: Iterable[Ledger], top_id: str) -> None:
        """Note that these ledgers have changed because a message never got its turn."""

    def record_expired(self, id: str) -> None:
        """Note that a long-lived agent was idle for too long, and is no longer a sub-agent."""

    def record_closed(self, id: str) -> None:
        """Note that a conversation will take no more turns."""

    async def wait_for_variables(self, session: Session) -> None:
        """After a snippet, wait until the session's variables can be recorded."""

    async def save(self) -> None:
        """Write all that has been noted, in one transaction."""

    def save_soon(self, scope: "Scope") -> None:
        """Start a `save`, and do not wait for it. Any thread may call this."""

    async def refresh(self, ledgers: Iterable[Ledger]) -> None:
        """Learn what other processes have spent against these ledgers."""

    async def claim(self, conversation: "Conversation", scope: "Scope") -> Checkpoint | None:
        """Become the owner of a stored conversation, and return its last checkpoint."""
        return None

    async def stored_children(self, node_id: str) -> list[Node]:
        """Read the stored trace below a node."""
        return []

    async def take_unanswered(self, checkpoint: Checkpoint) -> list[Node]:
        """List the messages that a crash kept its sub-agents from answering, each only once."""
        return []

    async def release(self) -> None:
        """Write no more, and give up the run's conversations so that another may resume them."""
