"""Arithmetic on spans of time, with which waits for a person are left out of a node's time."""

import time
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from orchestrator._display.protocols import ShownNode
from orchestrator._display.states import PERSON_WAITS

Span: TypeAlias = tuple[float, float]


def end_of(node: ShownNode) -> float:
    return node.ended or time.time()


def whole(node: ShownNode) -> Span:
    return node.started, end_of(node)


def person_waits(node: ShownNode) -> list[Span]:
    if "asks_a_person" in node.details:
        return [whole(node)]
    return [(start, end) for start, end in node.details.get(PERSON_WAITS, ())]


def at_work(node: ShownNode) -> list[Span]:
    return without([whole(node)], person_waits(node))


def length(spans: Iterable[Span]) -> float:
    return sum(end - start for start, end in spans)


def union(spans: Iterable[Span]) -> list[Span]:
    """Put spans in order, and merge those that overlap."""
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        elif start < end:
            merged.append((start, end))
    return merged


def without(spans: Sequence[Span], others: Iterable[Span]) -> list[Span]:
    """Return what is left of `spans`, which are in order and apart, once `others` are taken out."""
    left, holes = [], union(others)[::-1]
    for start, end in spans:
        while holes and holes[-1][0] < end:
            if start < holes[-1][0]:
                left.append((start, holes[-1][0]))
            start = max(start, holes[-1][1])
            if start >= end:
                break
            holes.pop()
        if start < end:
            left.append((start, end))
    return left
