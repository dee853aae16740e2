from dataclasses import dataclass
from typing import TYPE_CHECKING

from orchestrator._records.trace import Kind, Node

if TYPE_CHECKING:
    from pydantic_ai.messages import ModelMessage, ModelResponse

_SHOWN = 100


@dataclass(frozen=True, repr=False)
class Event:
    """Something that happened in a run. `Orchestrator(on_event=...)` is told of each one."""

    node: Node
    """The piece of work that it happened to."""


class Started(Event):
    """A piece of work has started."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.node.name}, {self.node.input[:_SHOWN]!r})"


class Ended(Event):
    """A piece of work has ended. Its node has the status, the result and the usage."""

    def __repr__(self) -> str:
        node = self.node
        status = node.error or node.status
        return f"{type(self).__name__}({node.name}, {status}, {node.result[:_SHOWN]!r})"


class AgentStarted(Started):
    """An agent's turn begins, or is about to be refused."""


class AgentEnded(Ended):
    """An agent's turn is over."""


class ModelStarted(Started):
    """A request goes to a model."""


class ModelEnded(Ended):
    """The model has replied or failed, or the request was cancelled."""


class SnippetStarted(Started):
    """Code goes to the sandbox."""


class SnippetEnded(Ended):
    """The code has finished, failed or been killed."""


class ToolStarted(Started):
    """A snippet calls a tool."""


class ToolEnded(Ended):
    """The tool has returned or raised, or was cancelled."""


@dataclass(frozen=True, repr=False)
class ModelExchange(Event):
    """The messages of a request, which its node does not keep. Only the tracer is told of this."""

    sent: "ModelMessage"
    response: "ModelResponse | None"


EVENTS: dict[Kind, tuple[type[Started], type[Ended]]] = {
    "agent": (AgentStarted, AgentEnded),
    "model": (ModelStarted, ModelEnded),
    "snippet": (SnippetStarted, SnippetEnded),
    "tool": (ToolStarted, ToolEnded),
    "group": (Started, Ended),
}
