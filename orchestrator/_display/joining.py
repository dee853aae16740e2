"""Joins the parts of paused work, so that a display has each agent and each call once.

A pause ends every node above the call that waits, and resuming makes a new node for each of them.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from copy import copy
from itertools import pairwise
from typing import Any, TypeVar

from orchestrator._display import spans
from orchestrator._display.protocols import ShownNode
from orchestrator._display.states import (
    CALL,
    DECIDED_BY,
    DECISION,
    NOT_BEGUN,
    PERSON_WAITS,
    WITHDRAWN,
    is_unfinished,
    is_waiting,
)
from orchestrator._display.text import total_usage

N = TypeVar("N", bound=ShownNode)

_LASTING = (DECISION, DECIDED_BY, "approved", "corrected", "conversation")
"""The details that stay true of the later parts."""
_GIVEN_UP = "It was waiting for a person when it was given up."


def joined(parts: Sequence[N]) -> N:
    """Return one tree for a trace, or for the traces of a turn before and after its pauses.

    Each node has the id of its first part, the state of its last, and the children of them all.
    The traces are not changed. If nothing in a single trace has waited, it is returned itself.
    """
    if len(parts) == 1 and not any(map(involves_a_person, parts[0].walk())):
        return parts[0]
    root: Any = _join(parts, None, is_over=False)
    turns = parts[-1].children
    if root.kind == "group" and len(root.children) == 1 < len(turns) and not root.omitted:
        root = root.children[0]  # a stored run, which has had only one turn after all
        root.parent = None
    whole: N = root
    return whole


def involves_a_person(node: ShownNode) -> bool:
    details = node.details
    return _is_to_resume(node) or PERSON_WAITS in details or "asks_a_person" in details


def continues(later: ShownNode, earlier: ShownNode) -> bool:
    return _is_to_resume(earlier) and _identity(earlier) in _identities(later)


def _is_to_resume(node: ShownNode) -> bool:
    # A pydantic-ai agent's call has one node for its approval, and then another for the call.
    is_approval = "only_its_approval" in node.details and node.status == "ok"
    return is_waiting(node) or is_approval or WITHDRAWN in node.details


def _identities(node: ShownNode) -> tuple[Hashable, ...]:
    """Stores of formats 1 and 2 have no ids of calls, so there a node is known by its content."""
    content = node.kind, node.name, node.input
    return node.details.get(CALL), (node.details.get("conversation"), content), (None, content)


def _identity(node: ShownNode) -> Hashable:
    call, content, _ = _identities(node)
    return call or content


def _children_in_parts(parts: Sequence[ShownNode]) -> list[list[ShownNode]]:
    """List the children of all these parts, each as the list of its own parts."""
    children: list[list[ShownNode]] = []
    paused: dict[Hashable, deque[list[ShownNode]]] = defaultdict(deque)
    for part in parts:
        lookalikes = []
        for node in part.children[:]:
            keys = _identities(node) if paused else ()
            if queue := next((paused[key] for key in keys if paused.get(key)), None):
                (child := queue.popleft()).append(node)
            else:
                children.append(child := [node])
            if not _is_to_resume(node):
                continue
            if node.kind == "snippet" or CALL in node.details or "conversation" in node.details:
                paused[_identity(node)].append(child)
            else:  # an equal call in this same part is another call
                lookalikes.append(child)
        for child in lookalikes:
            paused[_identity(child[-1])].append(child)
    return children


def _join(parts: Sequence[ShownNode], parent: ShownNode | None, *, is_over: bool) -> ShownNode:
    """`is_over` says that nothing can resume this work any more."""
    parts = [part for part in parts if WITHDRAWN not in part.details] or parts[-1:]
    node: Any = copy(parts[-1])
    node.parent, node.details = parent, dict(node.details)
    if len(parts) > 1:
        _add_earlier_parts(node, parts)
    if is_over and is_waiting(node):
        node.status, node.error, node.result = "cancelled", None, _GIVEN_UP
        node.details[NOT_BEGUN] = True
    # A group's turns can be resumed after it has ended, until their agent takes another task.
    has_ended = not (is_unfinished(node) or node.kind == "group" or WITHDRAWN in node.details)
    children = _children_in_parts(parts)
    latest = {each[-1].details.get("conversation"): each for each in children}
    node.children = [
        _join(each, node, is_over=has_ended or _is_replaced(each, latest)) for each in children
    ]
    if waits := _person_waits(parts, node.children):
        node.details[PERSON_WAITS] = waits
    return node  # type: ignore[no-any-return]


def _is_replaced(turn: list[ShownNode], latest: dict[object, list[ShownNode]]) -> bool:
    conversation = turn[-1].details.get("conversation")
    return bool(conversation) and latest.get(conversation, turn) is not turn


def _add_earlier_parts(node: Any, parts: Sequence[ShownNode]) -> None:
    first = parts[0]
    node.id, node.started, node.input = first.id, first.started, first.input
    node.usage = total_usage(parts)
    node.output = "".join(part.output for part in parts)
    node.images = [each for part in parts for each in part.images]
    node.omitted = sum(part.omitted for part in parts)
    node.omitted_failures = [each for part in parts for each in part.omitted_failures]
    lasting = {key: part.details[key] for part in parts for key in _LASTING if key in part.details}
    node.details |= lasting
    if waits := [each for part in parts for each in part.details.get("waits", ())]:
        node.details["waits"] = waits
    if omitted := sum(part.details.get("omitted_images", 0) for part in parts):
        node.details["omitted_images"] = omitted


def _person_waits(parts: Sequence[ShownNode], children: Sequence[ShownNode]) -> list[spans.Span]:
    """Work waits between its parts, and while one child waits and no other is at work."""
    own = [span for part in parts for span in spans.person_waits(part)]
    own += [(spans.end_of(earlier), later.started) for earlier, later in pairwise(parts)]
    if below := spans.union(span for child in children for span in spans.person_waits(child)):
        own += spans.without(below, (span for child in children for span in spans.at_work(child)))
    return spans.union(own)
