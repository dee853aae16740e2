"""What the core hands to a store, so that a conversation can resume in another process."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from orchestrator._limits.ledger import Ledger
from orchestrator._model.history.compaction_state import Compaction
from orchestrator._records.approvals import ApprovalRequest
from orchestrator._records.trace import Node, Usage
from sandbox.embedding import Log, Session, Variables

if TYPE_CHECKING:
    from pydantic_ai.messages import ModelMessage


class FinishedPart(NamedTuple):
    name: str
    arguments: Any
    result: Any


@dataclass(frozen=True)
class CallRecord:
    """The names of these fields are part of the stored format."""

    shown: bytes | None = None
    """The packed arguments that a person has been asked to approve."""
    approved: bool = False
    agent: str = ""
    """The id of the agent that has begun a turn on this call."""
    seconds: float = 0
    """How long that turn had run when it paused."""
    ended: bool = False
    """Whether that turn is over. For a pydantic-ai agent's own call, whether it has begun."""
    finished: FinishedPart | None = None
    revision: int = 0
    """How many times the person has been asked again, because the arguments had changed."""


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
    has_log: bool = False
    """Whether the fields below were kept. Format 1 did not keep them."""
    task: str = ""
    """The preview of the task."""
    seconds: float = 0
    """How long the turn has run, apart from any pause."""
    action: str = ""
    """The id of the snippet, or the batch of a model's own calls, that is under way."""
    action_seconds: float = 0
    reports: Sequence[str] = ()
    """In the text protocol, the results of the blocks of the last reply that have run."""
    earlier_nodes: Sequence[tuple[str, int]] = ()
    """`node` and `reported` as they were at each earlier pause or crash in this step."""
    earlier_sub_agents: Sequence[str] = ()
    """The long-lived sub-agents that there were before this step."""
    agents_started: int = 0
    """For a root agent's turn, its count towards `max_tree_agents`."""
    tool_calls: Mapping[str, int] = field(default_factory=dict)
    """For a root agent's turn, its counts towards the tools' `max_calls`."""
    approved_tools: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For a root agent's turn, the tools that a person has approved for the rest of it."""
    made_files: Sequence[str] = ()
    """The files that it has made, changed or removed."""
    shut_down: bool = False
    """Whether the orchestrator was closed in the middle of the turn."""
    asked_to_answer: bool = False
    """Whether the model has been told that it has no steps left."""
    validates_script: bool = False
    """Whether the turn runs a script whose value must fit the agent's `returns`."""


@dataclass(frozen=True)
class Action:
    """One snippet, or one batch of a model's own calls."""

    id: str
    is_resumed: bool
    """Whether it had begun before a pause or a crash."""
    seconds_used: float
    earlier_sub_agents: Sequence[str]
    record_progress: Callable[[], None]
    """Notes its conversation for the next save."""

    def call_id(self, number: int) -> str:
        return f"{self.id}-{number}"


@dataclass(slots=True)
class Checkpoint:
    """All that a conversation needs in order to resume from one point. It is never changed."""

    agent: str
    top_id: str
    """The id of the highest conversation above it in the same process, or else its own."""
    messages: "list[ModelMessage]" = field(default_factory=list)
    variables: Variables | None = None
    sub_agents: dict[str, str] = field(default_factory=dict)
    """Maps the id of each long-lived sub-agent to the name under which it is listed."""
    progress: TurnProgress | None = None
    files: Mapping[str, bytes] | None = None
    """The files in its working folder, if it has one."""
    log: Log | None = None
    pending: Sequence[ApprovalRequest] = ()
    calls: dict[str, CallRecord] = field(default_factory=dict)
    """This is filled in only by `claim`. Each record is written by itself, by `record_call`."""
    compaction: Compaction | None = None
    mounts: dict[str, bytes] = field(default_factory=dict)
    """Each mount's record of its changes. The changed files are among `files`."""
    input_names: frozenset[str] = frozenset()
    """The variables that outlast the others."""
    description: str = ""
    """What the model has yet to be told about its inputs and files."""
    exposed_by: Sequence[str] = ()
    steering: Sequence[str] = ()
    """The messages from `steer` that its model has yet to be given."""


@dataclass(frozen=True)
class StoredOptions:
    """What a run was started with. The names of these fields are part of the stored format."""

    keywords: dict[str, Any]
    account: str
    """The key of the ledger for the run's budget."""
    one_call: bool
    """Whether the host makes only one call, as with `execute`."""


class RecordedScope(Protocol):
    """What a store reads of a scope."""

    node: Node
    position: int
    own_usage: Usage
    top_id: str
    ledgers: tuple[Ledger, ...]

    @property
    def parent(self) -> "RecordedScope | None": ...

    @property
    def queued_call(self) -> str: ...


class RecordedConversation(Protocol):
    """What a store reads of a conversation."""

    id: str
    top_id: str
    long_lived: bool

    def checkpoint(self) -> Checkpoint: ...


class Checkpointer:
    """Writes down what one run does. The `record` methods only take notes, for the next `save`.

    This class itself does nothing, and serves the runs that have no store. A store subclasses it.
    """

    is_durable = False
    """Whether what it saves can be restored, so that a paused tree need not stay in memory."""

    def record_scope(self, scope: RecordedScope) -> None:
        """Note that a scope's node or ledgers have changed. Any thread may call this."""

    def record_conversation(self, conversation: RecordedConversation) -> None:
        """Note a conversation as it is now."""

    def record_call(self, conversation_id: str, call_id: str, record: CallRecord | None) -> None:
        """Note a call's record, or that it has none any more."""

    def record_queued(self, placeholder: RecordedScope) -> AbstractContextManager[None]:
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

    def save_soon(self) -> None:
        """Have a `save` made within a few milliseconds, and do not wait. Any thread may call it."""

    async def refresh(self, ledgers: Iterable[Ledger]) -> None:
        """Learn what other processes have spent against these ledgers."""

    async def claim(
        self, id: str, agent: str, top_id: str, *, even_if_owned: bool
    ) -> Checkpoint | None:
        """Become the owner of a stored conversation, and return its last checkpoint."""
        return None

    async def stored_children(self, node_id: str) -> list[Node]:
        """Read the stored trace below a node."""
        return []

    async def unanswered(self, checkpoint: Checkpoint) -> dict[str, Node]:
        """Find the messages that a crash kept its sub-agents from answering, by their ids."""
        return {}

    def record_reported(self, unanswered: dict[str, Node]) -> None:
        """Note that the model has been told of these messages, so that they are not found again."""

    async def release(self, *, save: bool = False) -> None:
        """Write no more, and give up the run's conversations so that another may resume them.

        With `save`, what has been noted is written in the same transaction.
        """
