"""Says how a node stands: whether it waits, has failed or was cut off, and who decided on it."""

import re
from collections.abc import Mapping
from typing import Any

from orchestrator._display.protocols import ShownNode

CALL = "call"
"""The key, in a node's details, of an id that all the parts of one paused piece of work share."""
DECISION, DECIDED_BY = "decision", "decided_by"
"""The keys of "approved", "denied" or "answered", and of "person", "on_approval" or "turn"."""
PERSON_WAITS = "person_waits"
"""The key of the start and the end of each time that the work waited only for a person."""
WITHDRAWN = "withdrawn"
"""The key that marks a part of a turn which did nothing, and left its request pending."""
NOT_BEGUN = "not_begun"
"""The key that marks a tool's call that was cancelled before the tool ran."""
DENIALS = {"person": "A person denied the call to", "on_approval": "The host denied the call to"}
"""How the message of a denial begins, by who decided."""

_DECIDERS = {"person": " by a person", "on_approval": " by on_approval", "turn": " for the turn"}
_EFFECT_UNKNOWN = re.compile(r"may or may not have had effect")


def is_waiting(node: ShownNode) -> bool:
    """Say whether a node has paused for a person. A trace records that as an error."""
    return node.error == "awaiting_approval"


def is_unfinished(node: ShownNode) -> bool:
    return node.status == "running" or is_waiting(node)


def has_error(node: ShownNode) -> bool:
    """Say whether a node has failed or was denied. To its caller, either one is an error."""
    return bool(node.error) and not is_waiting(node)


def has_failed(node: ShownNode) -> bool:
    return has_error(node) and not is_denied(node)


def is_denied(node: ShownNode) -> bool:
    """Say whether a node is a call that was denied, or work that such a denial has ended."""
    if not has_error(node):
        return False
    if verdict(node) == "denied":
        return True
    if node.kind == "group" and not node.result:  # a stored run, which stands as its last turn does
        return any(map(is_denied, node.children[-1:]))
    quotes_a_denial = any(words in node.result for words in DENIALS.values())
    return quotes_a_denial and any(map(is_denied, reversed(node.children)))


def counted_failures(node: ShownNode) -> list[Mapping[str, Any]]:
    """List the entries for failures that a node had no room to keep, without the denials."""
    return [each for each in node.omitted_failures if "denied" not in each]


def may_have_had_effect(node: ShownNode) -> bool:
    """Say whether a tool was cut off while it ran. A sync one may even be running still."""
    if node.kind != "tool" or node.status in ("ok", "running"):
        return False
    if any(key in node.details for key in (NOT_BEGUN, "asks_a_person", "only_its_approval")):
        return False
    was_stopped = node.status == "cancelled" or node.error == "interrupted"
    return was_stopped or bool(_EFFECT_UNKNOWN.search(node.result))


def verdict(node: ShownNode) -> str:
    """Give "approved", "denied" or "answered", or nothing if nobody has decided on a node."""
    details = node.details
    if DECISION in details:
        return str(details[DECISION])
    if "approved" in details:  # all that the traces of formats 1 and 2 have
        return "approved" if details["approved"] else "denied"
    return "answered" if "asks_a_person" in details and node.status == "ok" else ""


def decision(node: ShownNode) -> str:
    """Say who decided what on a node, if anybody did."""
    if not (what := verdict(node)):
        return ""
    who = _DECIDERS.get(node.details.get(DECIDED_BY, "person" if what == "answered" else ""), "")
    return f"{'corrected and ' if 'corrected' in node.details else ''}{what}{who}"


def status(node: ShownNode) -> str:
    return "waiting" if is_waiting(node) else "denied" if is_denied(node) else node.status


def state(node: ShownNode) -> str:
    """Say all that a row does of how a node stands. It is empty for an ordinary success."""
    word = status(node)
    word = node.error or word if word == "error" else word
    is_implied = word == "ok" or word == verdict(node)
    effect = "may have had effect" if may_have_had_effect(node) else ""
    return ", ".join(filter(None, [decision(node), "" if is_implied else word, effect]))
