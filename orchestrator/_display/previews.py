"""Shortens texts that are alike: each to what tells it apart, or all to what they share."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest

from orchestrator._display.protocols import ShownNode

_SHORT = 24
"""So many characters that texts share are not worth leaving out."""
_KEPT = 10
"""About how many characters are kept on each side of what is left out."""
_COMPARED = 4000
_MAX_DIFFERENCES = 12
_NUMBER = re.compile(r"(\d+)")
_NUMBERS_LISTED = 5


class Previews:
    """Gives the inputs of some nodes, without the long stretches that their namesakes have too."""

    def __init__(self, nodes: Iterable[ShownNode]) -> None:
        inputs: dict[str, set[str]] = defaultdict(set)
        for node in nodes:
            if len(node.input) > _SHORT and node.kind in ("agent", "tool"):
                inputs[node.name].add(node.input)
        self._shortened: dict[tuple[str, str], str] = {}
        for name, texts in inputs.items():
            lines = {text: " ".join(text[:_COMPARED].split()) for text in texts}
            places = dict(_differences(list({*lines.values()})))
            for text, line in lines.items():
                self._shortened[name, text] = _around(line, places[line])

    def of(self, node: ShownNode) -> str:
        return self._shortened.get((node.name, node.input), node.input)


def _differences(texts: list[str]) -> Iterator[tuple[str, list[int]]]:
    """Yield each text with the places at which it parts from others that were the same so far."""
    groups: list[tuple[list[str], list[int]]] = [(texts, [])]
    while groups:
        group, places = groups.pop()
        if len(group) == 1 or len(places) == _MAX_DIFFERENCES:
            yield from ((text, places) for text in group)
            continue
        place, branches = len(_shared_start(group)), defaultdict(list)
        for text in group:
            branches[text[place : place + 1]].append(text)
        groups += [(branch, [*places, place]) for branch in branches.values()]


def _shared_start(texts: list[str]) -> str:
    first, last = min(texts), max(texts)  # all the others sort between these
    different = (n for n, (a, b) in enumerate(zip(first, last, strict=False)) if a != b)
    return first[: next(different, len(first))]


def _around(text: str, places: list[int]) -> str:
    pieces, start = [], 0
    for earlier, place in zip([0, *places], places, strict=False):
        if place - earlier > _SHORT:
            space = text.rfind(" ", earlier + 1, earlier + _KEPT + 1)
            pieces.append(text[start : space if space > 0 else earlier + _KEPT])
            start = text.find(" ", place - _KEPT - 1, place) + 1 or place - _KEPT
    return " \u2026 ".join([*pieces, text[start:]])


def in_common(messages: Sequence[str]) -> str:
    """Word a message that is true of all of these. It lists the numbers in which they differ."""
    pieces = []
    split = map(_NUMBER.split, dict.fromkeys(messages))
    for index, column in enumerate(zip_longest(*split, fillvalue="")):
        values = list(dict.fromkeys(column))
        if len(values) == 1:
            pieces.append(values[0])
        elif index % 2 and all(values):
            pieces.append(
                f"{{{', '.join(values)}}}" if len(values) <= _NUMBERS_LISTED else "\u2026"
            )
        else:
            return f"{''.join(pieces)}{_shared_start(values)}\u2026"
    return "".join(pieces)
