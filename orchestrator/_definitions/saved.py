"""A conversation as a store keeps it."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from orchestrator._definitions.settings import Settings, given
from sandbox._host.variables import Variables

if TYPE_CHECKING:
    from pydantic_ai.messages import ModelMessage


@dataclass
class Progress:
    """How far a turn has come."""

    key: str
    """Names the turn, also after it has moved to another process."""
    node: str
    """The id of its node in the trace."""
    by_model: bool = False
    """Whether a model has been given its task."""
    reported: int = 0
    """How many of that node's children the messages account for."""
    iterations: int = 0
    failures: int = 0
    ended: bool = False


@dataclass(frozen=True)
class SavedStep:
    """All that a conversation needs to go on from here."""

    agent: str
    top: str
    """The id of the highest conversation above it in the same process, or its own."""
    messages: "list[ModelMessage]" = field(default_factory=list)
    variables: Variables | None = None
    sub_agents: dict[str, str] = field(default_factory=dict)
    """The long-lived ones: each id, and the listed agent or contract that it is."""
    progress: Progress | None = None


@dataclass(frozen=True)
class Terms:
    """What a run was started with, which still holds when it is resumed."""

    keywords: dict[str, Any]
    account: str
    """Names the ledger of its budget."""
    one_call: bool


def portable(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that mean the same in another process, and hold no secret."""
    local = ("model", "model_settings", "context", "isolation")
    return {
        name: given(value) if isinstance(value, Settings) else value
        for name, value in settings.items()
        if name not in local
    }
