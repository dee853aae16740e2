"""What a list of stored conversations says about each."""

from dataclasses import dataclass

from orchestrator._records.approvals import ApprovalRequest
from orchestrator._records.trace import Usage


@dataclass(frozen=True)
class ConversationSummary:
    """A stored conversation, as `Orchestrator.conversations` lists it."""

    id: str
    """The id to give to `resume` or `delete`."""
    agent: str
    """The name of its agent."""
    state: str
    """How its last turn stands: `running`, `paused`, `ok`, `cancelled`, `interrupted` if its
    process died, or the `error` of its cancel. It is `queued` while it waits for a worker, and
    `no turn` before its first."""
    in_use: bool
    """Whether it has a live owner, such as a chat that has not been stopped."""
    updated: float
    """When it was started or a turn last began, paused or ended, in seconds since the epoch."""
    usage: Usage
    """What all its turns have spent, including their sub-agents."""
    task: str
    """A preview of its last turn's task."""
    labels: dict[str, str]
    """The labels that it was started or resumed with."""
    pending: list[ApprovalRequest]
    """The requests that wait for a person."""
