"""Formats a trace's figures, and prints untrusted text so that it cannot control a terminal."""

import json
import re
from collections.abc import Sequence
from typing import TextIO

from orchestrator._display import spans, states
from orchestrator._display.previews import Previews
from orchestrator._display.protocols import ShownNode, ShownUsage
from sandbox.embedding import sendable

_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]|\r(?!\n)")
_NUMBER = re.compile(r"\d+")
_SORTED_BY = 100
"""How many characters of a message tell one sort of failure from another."""


def visible(text: str) -> str:
    """Replace control characters with `\\uXXXX` escapes, which keep a JSON string's meaning."""
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def printable(text: str) -> str:
    """Make text `visible`, and fit for a notebook's messages, which hold only UTF-8."""
    return visible(sendable(text))


def spelt_out(text: str, keep: str = "") -> str:
    """Escape all that would not show as itself, such as characters with no width, except `keep`.

    Otherwise two arguments that a person is asked to approve could differ and look the same.
    """
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else json.dumps(c)[1:-1] for c in text)


def write(text: str, stream: TextIO) -> None:
    if text:
        print(visible(text).removesuffix("\n"), file=stream, flush=True)


def one_line(text: str, length: int) -> str:
    line = visible(" ".join(text[: 4 * length].split()))
    return line if len(line) <= length else f"{line[: length - 3]}..."


def brief(node: ShownNode, length: int, previews: Previews) -> str:
    """Give the start of what a node was given, or else of its failure or its model's reply."""
    shows_result = states.has_failed(node) or node.kind == "model"
    return one_line(node.result if shows_result else previews.of(node), length)


def seconds(node: ShownNode) -> str:
    """Say how long a node took, without its waits for a person."""
    return duration(max(spans.end_of(node) - node.started - person_seconds(node), 0))


def person_seconds(node: ShownNode) -> float:
    return spans.length(spans.person_waits(node))


def waiting(node: ShownNode) -> str:
    waits = [duration(node.waited)] if node.waited else []
    if for_a_person := person_seconds(node):
        waits.append(f"{duration(for_a_person)} for a person")
    return f"waited {' and '.join(waits)}" if waits else ""


def duration(elapsed: float) -> str:
    return f"{1000 * elapsed:.0f} ms" if elapsed < 1 else f"{elapsed:.1f} s"


def sort_of(node: ShownNode) -> tuple[str, str, str | None, str]:
    """Give a key that is equal for a failure and its repeats, whose numbers may differ."""
    return node.kind, node.name, node.error, _NUMBER.sub("0", node.result[:1000])[:_SORTED_BY]


def origin(node: ShownNode) -> str:
    """Say where the user's own code raised the exception that a node failed with, if it did."""
    raised = node.details.get("raised")
    return "{type} at {file}:{line}, in {function}".format_map(raised) if raised else ""


def total_usage(nodes: Sequence[ShownNode]) -> ShownUsage:
    return sum((node.usage for node in nodes[1:]), nodes[0].usage)


def spending(usage: ShownUsage) -> str:
    about = "about " if usage.estimated else ""
    cost = "cost unknown" if usage.cost is None else f"${usage.cost:.4f}"
    return f"{about}{usage.tokens:,} tokens, {cost}"


def spent(usage: ShownUsage) -> str:
    """Give a row's spending, which is empty if there is none. A tool can cost money alone."""
    if usage.tokens:
        return spending(usage)
    return f"{'about ' if usage.estimated else ''}${usage.cost:.4f}" if usage.cost else ""


def closing_line(root: ShownNode) -> str:
    """Sum up a tree whose parts have been joined."""
    agents = sum(node.kind == "agent" for node in root.walk())
    counts = f"{count(agents, 'agent')}, {count(root.usage.requests, 'request')}"
    waited = sum(node.waited for node in root.walk())
    waits = f" (waits for limits add up to {duration(waited)})" if waited else ""
    if for_a_person := person_seconds(root):
        waits += f", and {duration(for_a_person)} waiting for a person"
    return f"{counts}, {spending(root.usage)}, {seconds(root)}{waits}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
