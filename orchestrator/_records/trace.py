"""The tree of all that a run did, with what each piece of work spent and how long it waited."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from orchestrator._display.states import has_error
from sandbox import Media

Kind: TypeAlias = Literal["agent", "model", "snippet", "tool", "group"]
CORRECTED = "corrected"
"""The key, in a node's details, of the arguments that a person has changed, as JSON."""
EXPOSED_BY = "exposed_by"
"""The key, in a node's details, of the untrusted sources that had reached its agent."""
WITHHELD = "withheld"
"""The key that marks an exposed agent's turn, until its caller has been exposed by it too."""
INTERRUPTED = "interrupted"
"""The error of work whose process died."""
CUT_OFF = "It had begun, and may have had effect."
"""What is said of an approved call that a cancellation, a deadline or a crash has cut off."""
PREVIEW_LENGTH = 2000
"""How many characters of a value a node keeps."""


@dataclass(frozen=True, slots=True)
class Usage:
    """What was spent on models, by an agent and all its descendants."""

    requests: int = 0
    """The number of requests to models."""
    input_tokens: int = 0
    """The tokens that were sent, including cached ones."""
    output_tokens: int = 0
    """The tokens that models wrote."""
    cost: float | None = 0.0
    """The cost in US dollars, or `None` if any request had no known price."""
    estimated: bool = False
    """Whether it includes a guess, for a request that was cut off or that reported no usage."""

    @property
    def tokens(self) -> int:
        """The sum of the input and output tokens."""
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.requests + other.requests,
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            None if self.cost is None or other.cost is None else self.cost + other.cost,
            self.estimated or other.estimated,
        )

    def __sub__(self, part: "Usage") -> "Usage":
        # Rounding removes what is left over from adding the same costs in another order.
        return Usage(
            self.requests - part.requests,
            self.input_tokens - part.input_tokens,
            self.output_tokens - part.output_tokens,
            None if self.cost is None else max(round(self.cost - (part.cost or 0), 12), 0.0),
            self.estimated,
        )


NO_USAGE = Usage()


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """One piece of work in a run's trace. It is filled in as the work proceeds."""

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
    """Facts that only some kinds have, such as an agent's `conversation` and `budgets`.

    - An agent can also have `queue` and `worker`, and a model request has `provider`.
    - A snippet has `assigned`, and can have a failing `line` and `omitted_images`.
    - A call that was decided on has `approved`, `decision` and `decided_by`.
    - The nodes of one piece of work, before and after a pause, have the same `call`.
    - `raised` has the `type` of your code's exception, with the `file`, `line` and `function` of
      the innermost frame outside libraries. Models and snippets never see it.
    - `waits` has the `limit`, `started` and `seconds` of each wait. A request's `duration` leaves
      its wait out, and that of other work includes it.
    """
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
    """How many children were folded into this count, for lack of room. Their usage still counts."""
    images: list[Media] = field(default_factory=list)
    """The images and other media that a snippet showed. Its sub-agents' are in their nodes."""
    id: str = field(default_factory=lambda: os.urandom(12).hex())
    """An id that no other node has. It is the same in a store, and in every process."""
    omitted_failures: list[dict[str, Any]] = field(default_factory=list)
    """The failures in the `omitted` children, which are folded only after a great many.

    Each entry has a `kind`, a `name`, an `error`, their `count`, and the first one's `message`.
    An entry for calls that were denied also has `denied`, which is true.

    After 100 entries, the rest are counted under the name `(others)`.
    """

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

    def failures(self) -> list["Node"]:
        """List the nodes that failed, from this one down, each parent before its children.

            for node in outcome.trace.failures():
                print(node.name, node.error, node.result)

        A failure is listed even if the work above it recovered. A pause for approval is not a
        failure, and nor is work that was cancelled from above.
        """
        return [node for node in self.walk() if has_error(node)]

    def to_records(self) -> list[dict[str, Any]]:
        """Return one flat dict for this node and for each below it, in the order of `walk`.

            frame = pandas.DataFrame(outcome.trace.to_records())
            frame.groupby("agent").own_cost.sum()

        Every dict has the same keys, and every value is a string, a number, a bool or `None`.
        `cost` and `tokens` include a node's descendants. `own_cost` and `own_tokens` do not, so
        those are the columns to add up.

        Beside a node's own attributes and usage, the keys are `parent_id`, `depth`, `agent`,
        `failed`, `file`, `line`, `conversation` and `worker`. `images` and `omitted_failures` are
        counts.
        """
        return list(map(_record, self.walk()))

    def fail(self, error: str, message: str) -> None:
        """Mark this work as failed, with a short code and a message."""
        self.status, self.error, self.result = "error", error, message

    def __repr__(self) -> str:
        return f"<{self.kind} {self.name}: {self.error or self.status}>"


def lineage(node: Node | None) -> list[Node]:
    """List a node and all that are above it. The root is last."""
    nodes = []
    while node:
        nodes.append(node)
        node = node.parent
    return nodes


def agent_of(work: Node | None) -> Node | None:
    """Return the turn of the agent that does this work."""
    while work and work.kind != "agent":
        work = work.parent
    return work


def media_in(node: Node) -> list[Media]:
    """List the media of a node and of all those below it, each child's before its parent's."""
    below = [each for child in node.children for each in media_in(child)]
    return below + node.images


def media_to_pass_on(node: Node) -> list[Media]:
    """List those of them that the node's caller may see."""
    if WITHHELD in node.details:
        return []
    return [each for child in node.children for each in media_to_pass_on(child)] + node.images


def omit_media(node: Node, count: int) -> None:
    """Record that a node had this many more media than it keeps."""
    if count:
        node.details["omitted_images"] = node.details.get("omitted_images", 0) + count


def count_children(parent: Node) -> int:
    """Count all the children that a node has had, including those that it did not keep."""
    return len(parent.children) + parent.omitted


def add_wait(details: dict[str, Any], limit: str, started: float, seconds: float) -> None:
    """Record a wait. All the waits for one limit are added up, so that the list stays short."""
    waits = details.setdefault("waits", [])
    if earlier := next((wait for wait in waits if wait["limit"] == limit), None):
        earlier["seconds"] += seconds
    else:
        waits.append({"limit": limit, "started": started, "seconds": seconds})


@contextmanager
def recording_wait(details: dict[str, Any], limit: str) -> Iterator[None]:
    """Record this block as a wait, however it ends."""
    started, clock = time.time(), time.monotonic()
    try:
        yield
    finally:
        add_wait(details, limit, started, time.monotonic() - clock)


def merge_waits(part: Mapping[str, Any], *, into: dict[str, Any]) -> None:
    """Add the waits that another process recorded. Doing so again only brings them up to date."""
    if "waits" in part:
        both = [*into.get("waits", ()), *part["waits"]]
        into["waits"] = list({(wait["limit"], wait["started"]): wait for wait in both}.values())


def _record(node: Node) -> dict[str, Any]:
    agent, usage, raised = agent_of(node), node.usage, node.details.get("raised", {})
    own = usage - sum((child.usage for child in node.children), NO_USAGE)
    return {
        "id": node.id,
        "parent_id": node.parent.id if node.parent else None,
        "trace_id": node.trace_id,
        "depth": len(lineage(node.parent)),
        "kind": node.kind,
        "name": node.name,
        "agent": agent.name if agent else None,
        "status": node.status,
        "error": node.error,
        "failed": has_error(node),
        "started": node.started,
        "ended": node.ended,
        "duration": node.duration,
        "waited": node.waited,
        "requests": usage.requests,
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "tokens": usage.tokens,
        "cost": usage.cost,
        "estimated": usage.estimated,
        "own_tokens": own.tokens,
        "own_cost": own.cost,
        "input": node.input,
        "result": node.result,
        "output": node.output,
        "images": len(node.images),
        "file": raised.get("file"),
        "line": raised.get("line", node.details.get("line")),
        "conversation": node.details.get("conversation"),
        "worker": node.details.get("worker"),
        "omitted": node.omitted,
        "omitted_failures": sum(failures["count"] for failures in node.omitted_failures),
    }
