"""What a paused tree waits for."""

from dataclasses import dataclass, field
from typing import Any, Literal

AWAITING_APPROVAL = "awaiting_approval"
"""The error of work that has paused. It can resume once a person has answered."""
DENIED = "denied"
"""The error of a call that a person has denied, or that needs one and cannot wait."""


@dataclass(frozen=True)
class ApprovalRequest:
    """A call that waits for a person. It is in `outcome.pending` and in `chat.pending`.

        [request] = outcome.pending
        print(request.tool, request.arguments)
        outcome = await chat.approve(request.id)

    A model chose the arguments, so show them as text, and never as markup.
    """

    id: str
    """What to give to `approve`, `deny` or `answer`. It is also the call's `Context.call_id`,
    with a suffix if the request replaces one whose arguments had changed.
    """
    agent: str
    """The name of the agent that makes the call."""
    tool: str
    """The name of the tool, sub-agent or contract that is called."""
    arguments: dict[str, Any]
    """The checked arguments by name, with their defaults, as plain data."""
    kind: Literal["approval", "question"] = "approval"
    """A question comes from `HumanTool()`, and its text is `arguments["question"]`."""
    conversation: str = ""
    """The id of the root agent's conversation, for `Orchestrator.resume`."""
    exposed_by: list[str] = field(default_factory=list)
    """The untrusted sources whose data has reached that agent, and may have shaped the call."""


def exposure_of(request: ApprovalRequest) -> str:
    return f"{request.agent} has read untrusted data from: {', '.join(request.exposed_by)}."


@dataclass(frozen=True)
class Decision:
    """A person's reply to a request."""

    approved: bool
    text: str = ""
    """The reason for a denial, or the answer to a question."""
    corrections: bytes = b""
    """The packed arguments that the person has given in place of those that were shown."""
    by: Literal["person", "on_approval", "turn"] = "person"
    """Who decided. `turn` is an earlier approval for the whole turn."""
