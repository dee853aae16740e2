from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from orchestrator._definitions.usage import NOTHING, Usage

Kind: TypeAlias = Literal["agent", "model", "snippet", "tool", "group"]
INTERRUPTED = "interrupted"
"""The error of work whose process died."""
_MAX_CHILDREN = 10_000


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """One piece of work in a run's trace. It is filled in as the work goes on."""

    kind: Kind
    """`group` is the root of the host's `parallel` or `pipeline`."""
    name: str
    trace_id: str
    parent: "Node | None"
    started: float
    """Seconds since the epoch."""
    input: str = ""
    """The task, the code, or the arguments. Long values are cut."""
    details: dict[str, Any] = field(default_factory=dict)
    ended: float | None = None
    status: Literal["running", "ok", "error", "cancelled"] = "running"
    """`cancelled` means that something above it ended it."""
    error: str | None = None
    """With the status `error`, a short code such as `timeout`."""
    result: str = ""
    """The value, or the error's message. Long values are cut."""
    output: str = ""
    """What a snippet printed."""
    usage: Usage = NOTHING
    children: list["Node"] = field(default_factory=list)
    omitted: int = 0
    """Children past the 10,000 that a node keeps. Their usage still counts."""

    @property
    def duration(self) -> float | None:
        return None if self.ended is None else self.ended - self.started

    def walk(self) -> Iterator["Node"]:
        """This node and all below it, parents first."""
        yield self
        for child in self.children:
            yield from child.walk()

    def fail(self, error: str, message: str) -> None:
        self.status, self.error, self.result = "error", error, message

    def __repr__(self) -> str:
        return f"<{self.kind} {self.name}: {self.error or self.status}>"


def adopt(parent: Node, child: Node) -> None:
    if len(parent.children) < _MAX_CHILDREN:
        parent.children.append(child)
    else:
        parent.omitted += 1


def count(parent: Node) -> int:
    """How many children it has had."""
    return len(parent.children) + parent.omitted
