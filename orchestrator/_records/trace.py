import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from orchestrator._records.usage import NO_USAGE, Usage
from sandbox import Image

Kind: TypeAlias = Literal["agent", "model", "snippet", "tool", "group"]
INTERRUPTED = "interrupted"
"""The error of work whose process died."""
PREVIEW_LENGTH = 2000
"""How many characters of a value a node keeps."""
_MAX_CHILDREN = 10_000


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """One piece of work in a run's trace. It is filled in as the work goes on."""

    kind: Kind
    """What sort of work it is. A `group` is the root of the host's `parallel` or `pipeline`."""
    name: str
    """The name of the agent, model or tool, or a snippet's language."""
    trace_id: str
    """An id that all the nodes of one tree share."""
    parent: "Node | None"
    """The work that this is part of, or `None` at the root."""
    started: float
    """When it started, in seconds since the epoch."""
    input: str = ""
    """The task, the code, or the arguments. Long values are cut."""
    details: dict[str, Any] = field(default_factory=dict)
    """Facts that only some kinds have, such as an agent's `conversation` and `budgets`."""
    ended: float | None = None
    """When it ended, in seconds since the epoch, or `None` while it runs."""
    status: Literal["running", "ok", "error", "cancelled"] = "running"
    """How it stands. `cancelled` means that something above it ended it."""
    error: str | None = None
    """With the status `error`, a short code such as `timeout`."""
    result: str = ""
    """The value, or the error's message. Long values are cut."""
    output: str = ""
    """What a snippet printed."""
    usage: Usage = NO_USAGE
    """What it and all its descendants spent."""
    children: list["Node"] = field(default_factory=list)
    """The work that is part of this, in the order in which it started."""
    omitted: int = 0
    """How many children it had past the 10,000 that a node keeps. Their usage still counts."""
    images: list[Image] = field(default_factory=list)
    """The images that a snippet showed. Those of its sub-agents are in the nodes below it."""
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    """An id that no other node has. It is the same in a store, and in every process."""

    @property
    def duration(self) -> float | None:
        """How many seconds it took, or `None` while it runs."""
        return None if self.ended is None else self.ended - self.started

    @property
    def waited(self) -> float:
        """How many seconds it waited for a rate limit or for `max_concurrent_requests`.

        Its descendants' waits are not included. `details["waits"]` names each limit.
        """
        return sum((wait["seconds"] for wait in self.details.get("waits", ())), 0.0)

    def walk(self) -> Iterator["Node"]:
        """Yield this node and all below it, each parent before its children."""
        yield self
        for child in self.children:
            yield from child.walk()

    def fail(self, error: str, message: str) -> None:
        """Mark this work as failed, with a short code and a message."""
        self.status, self.error, self.result = "error", error, message

    def __repr__(self) -> str:
        return f"<{self.kind} {self.name}: {self.error or self.status}>"


def add_child(parent: Node, child: Node) -> None:
    if len(parent.children) < _MAX_CHILDREN:
        parent.children.append(child)
    else:
        parent.omitted += 1


def images_in(node: Node) -> list[Image]:
    """List the images of a node and of all those below it, each child's before its parent's."""
    below = [image for child in node.children for image in images_in(child)]
    return below + node.images


def omit_images(node: Node, count: int) -> None:
    """Record that a node had this many more images than it keeps."""
    if count:
        node.details["omitted_images"] = node.details.get("omitted_images", 0) + count


def count_children(parent: Node) -> int:
    """Count all the children that a node has had, including those that it did not keep."""
    return len(parent.children) + parent.omitted
