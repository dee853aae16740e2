"""Finds the edits that turn one list of lines into another.

difflib takes quadratic time if the edits are many. So a long stretch is first split at rare lines
that both sides have in the same order, as in a patience diff.
"""

import difflib
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

_FEW_LINES = 200
_MOST_SPLITS = 8
"""Each level of splitting may read all the lines again."""
_MOST_LINES_COMPARED = 20_000
"""A longer stretch that cannot be split is replaced as a whole."""


class Edit(NamedTuple):
    """Some lines, and those that take their place."""

    old: slice
    new: slice


def edits_between(old: list[str], new: list[str]) -> Iterator[Edit]:
    return _edits(old, new, 0, 0, _MOST_SPLITS)


def _edits(old: list[str], new: list[str], old_at: int, new_at: int, splits: int) -> Iterator[Edit]:
    """Compare two stretches, which begin at the lines `old_at` and `new_at` of their files."""
    if old == new:
        return
    start = _equal_count(old, new)
    end = _equal_count(old[start:][::-1], new[start:][::-1])
    old, new = old[start : len(old) - end], new[start : len(new) - end]
    old_at, new_at, shorter = old_at + start, new_at + start, min(len(old), len(new))
    if splits and shorter > _FEW_LINES and (anchors := _anchors(old, new)):
        i = j = 0
        for old_to, new_to in [*anchors, (len(old), len(new))]:
            yield from _edits(old[i:old_to], new[j:new_to], old_at + i, new_at + j, splits - 1)
            i, j = old_to + 1, new_to + 1
    elif shorter > _MOST_LINES_COMPARED:
        yield Edit(slice(old_at, old_at + len(old)), slice(new_at, new_at + len(new)))
    else:
        for tag, i, old_to, j, new_to in difflib.SequenceMatcher(None, old, new).get_opcodes():
            if tag != "equal":
                yield Edit(slice(old_at + i, old_at + old_to), slice(new_at + j, new_at + new_to))


def _equal_count(old: list[str], new: list[str]) -> int:
    differing = (n for n, (one, other) in enumerate(zip(old, new, strict=False)) if one != other)
    return next(differing, min(len(old), len(new)))


def _anchors(old: list[str], new: list[str]) -> list[tuple[int, int]]:
    """Pair the positions of the rarest lines that the two sides have equally often."""
    in_new = _positions(new)
    shared = [
        (positions, in_new[line])
        for line, positions in _positions(old).items()
        if len(positions) == len(in_new.get(line, ()))
    ]
    rarest = min((len(positions) for positions, _ in shared), default=0)
    pairs = (pair for each in shared if len(each[0]) == rarest for pair in zip(*each, strict=True))
    return _longest_increasing(sorted(pairs))


def _positions(lines: list[str]) -> dict[str, list[int]]:
    positions = defaultdict[str, list[int]](list)
    for position, line in enumerate(lines):
        positions[line].append(position)
    return positions


def _longest_increasing(pairs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Return the longest subsequence of the pairs in which their second numbers increase."""
    lowest_ends: list[int] = []  # for each length, the lowest number that ends such a subsequence
    counts_before = []
    for _, number in pairs:
        counts_before.append(count := bisect_left(lowest_ends, number))
        lowest_ends[count : count + 1] = [number]
    found: list[tuple[int, int]] = []
    for pair, count in zip(reversed(pairs), reversed(counts_before), strict=True):
        if count == len(lowest_ends) - len(found) - 1:
            found.append(pair)
    return found[::-1]
