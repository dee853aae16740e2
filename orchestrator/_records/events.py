"""What happens in a run, as its listeners and streams are told of it."""

import re
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from orchestrator._records.approvals import ApprovalRequest
from orchestrator._records.text import as_json_data
from orchestrator._records.trace import Kind, Node, agent_of, lineage

if TYPE_CHECKING:
    from pydantic_ai.messages import ModelMessage, ModelResponse

_SHOWN = 100
_WORD_START = re.compile("(?<=[a-z])(?=[A-Z])")


@dataclass(frozen=True, repr=False)
class Event:
    """Something that happened in a run. A `Stream` and `Orchestrator(on_event=...)` give these."""

    node: Node
    """The piece of work that it happened to."""

    @property
    def agent(self) -> str:
        """The name of the agent whose work this is."""
        return turn.name if (turn := agent_of(self.node)) else ""

    @property
    def depth(self) -> int:
        """How many levels that agent is below the root agent, whose depth is 0."""
        return max(sum(each.kind == "agent" for each in lineage(self.node)) - 1, 0)

    def to_dict(self) -> dict[str, Any]:
        """Return the event as data that `json.dumps` accepts. Its `type` names its class.

        It always has `type`, `agent`, `depth`, and the ids `node` and `parent`. A start adds
        `kind`, `name`, `input` and `time`. An end adds `kind`, `name`, `status`, `error`, `result`,
        `output`, `duration` and `usage`. Other events add their `text`, `request` or `count`.
        """
        node = self.node
        fields = {
            "type": _WORD_START.sub("_", type(self).__name__).lower(),
            "node": node.id,
            "parent": node.parent.id if node.parent else None,
            "agent": self.agent,
            "depth": self.depth,
        }
        plain: dict[str, Any] = as_json_data(fields | self._own_fields())
        return plain

    def _own_fields(self) -> dict[str, Any]:
        return {}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.node.name})"


class Started(Event):
    """A piece of work has started."""

    def _own_fields(self) -> dict[str, Any]:
        node = self.node
        return {"kind": node.kind, "name": node.name, "input": node.input, "time": node.started}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.node.name}, {self.node.input[:_SHOWN]!r})"


class Ended(Event):
    """A piece of work has ended. Its node has the status, the result and the usage."""

    def _own_fields(self) -> dict[str, Any]:
        node = self.node
        names = ("kind", "name", "status", "error", "result", "output", "duration")
        return {name: getattr(node, name) for name in names} | {"usage": asdict(node.usage)}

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
class Delta(Event):
    """The next piece of some text that is being written."""

    text: str
    """What to add to the earlier deltas of the same class and the same node."""

    def _own_fields(self) -> dict[str, Any]:
        return {"text": self.text}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.agent}, {self.text[:_SHOWN]!r})"


class TextDelta(Delta):
    """A model writes words."""


class ThinkingDelta(Delta):
    """A model writes its reasoning."""


class CodeDelta(Delta):
    """A model writes a snippet."""


class OutputDelta(Delta):
    """A snippet prints."""


class DeltasDiscarded(Event):
    """A model's request failed or its reply was rejected, so drop this node's deltas so far.

    That covers a reply that was cut off or refused, and words that failed `returns` or
    `check_result`. If the whole reply reads differently from its pieces, the right text follows.
    """


@dataclass(frozen=True, repr=False)
class ApprovalRequested(Event):
    """A call waits for a person."""

    request: ApprovalRequest
    """What is asked. If the turn pauses for it, it is in the outcome's `pending` too."""

    def _own_fields(self) -> dict[str, Any]:
        return {"request": vars(self.request)}


@dataclass(frozen=True, repr=False)
class EventsDropped(Event):
    """The reader of a stream fell so far behind that some events were left out here."""

    count: int
    """How many were left out."""

    def _own_fields(self) -> dict[str, Any]:
        return {"count": self.count}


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
