"""Finds the recording of a request, although the values in it change from run to run."""

import calendar
import difflib
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from orchestrator._testing.transcripts import Entry, Transcript
from sandbox.embedding import cut

_WORD = re.compile(r"[\w-]+(?:[.:+][\w-]+)*")
_VALUE = re.compile(r"\d|^[a-f]{6,}$|[a-z][A-Z]{2}.*[a-z]|(?:[a-z][A-Z].{0,6}){4}")
"""Is found in a number, a time or an id. Random letters change their case as no word does."""
_TIME_WORDS = {*calendar.day_name, *calendar.day_abbr, *calendar.month_name, *calendar.month_abbr}
_TIME_WORDS |= {"AM", "PM"}
_TIME_OR_ID = re.compile(
    r"""(?<![^\W_]) (?: [0-9a-f]{8} (?:-[0-9a-f]{4}){3} -[0-9a-f]{12}
    | (?:\d{4}-\d\d-\d\d[T ])? \d\d:\d\d:\d\d (?:\.\d+)? Z?
    | \d+\.\d{6,} | \d{10,}\.\d+ | [0-9a-f]{8,}
    | (?-i: (?=[\w-]{0,64}[a-z][A-Z]) (?=[\w-]{0,64}\d) [\w-]{16,} ) ) (?![^\W_])""",
    re.VERBOSE | re.IGNORECASE,
)
_DATE = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d)?")
_WRITTEN_BY_THE_PROGRAM = ("instructions", "tool", "user")
_SHORTEST_RENAMED = 4
"""A shorter number in a reply is too likely to be there for a reason of its own."""
_MOST_LINES, _LONGEST_LINE = 40, 500


class Matcher:
    """Results may differ in their values and their order, and the rest only in times and ids."""

    def __init__(self, recorded: Sequence[Transcript]) -> None:
        self._recorded = recorded
        self._by_shape: dict[Hashable, list[int]] = defaultdict(list)
        for index, transcript in enumerate(recorded):
            self._by_shape[_shape(transcript)].append(index)
        self._uses: Counter[int] = Counter()
        self._renamed: dict[str, str] = {}
        """What recorded values have turned into. A model may pass one on in a sub-agent's task."""

    def take(self, request: Transcript) -> tuple[int, dict[str, str]] | None:
        """Return the index of the request's recording, and the values that have replaced its."""
        candidates = [
            index
            for index in self._by_shape.get(_shape(request), ())
            if all(map(self._agrees, self._recorded[index], request))
        ]
        if not candidates:
            return None
        words = _words_in(request)

        def rank(index: int) -> tuple[bool, int, int]:
            recorded = self._recorded[index]
            return recorded != request, self._uses[index], -len(words & _words_in(recorded))

        best = min(candidates, key=rank)
        self._uses[best] += 1
        changes = _changed_values(self._recorded[best], request)
        self._renamed |= changes
        return best, changes

    def difference(self, request: Transcript) -> str:
        """Show how a request differs from the nearest one that was recorded."""
        words = _words_in(request)

        def nearness(recorded: Transcript) -> tuple[bool, int, int]:
            same = sum(old == new for old, new in zip(recorded, request, strict=False))
            return len(recorded) == len(request), same, -len(words ^ _words_in(recorded))

        same_agent = [each for each in self._recorded if each[0] == request[0]]
        nearest = max(same_agent or self._recorded, key=nearness, default=())
        lines = difflib.unified_diff(
            _lines(nearest), _lines(request), "recorded", "requested", n=1, lineterm=""
        )
        return "\n".join(cut(line, _LONGEST_LINE) for line in list(lines)[:_MOST_LINES])

    def _agrees(self, recorded: Entry, requested: Entry) -> bool:
        if recorded == requested or recorded.role not in _WRITTEN_BY_THE_PROGRAM:
            return True
        texts = (recorded.text, renamed(recorded.text, self._renamed), requested.text)
        *expected, actual = (_without_times_and_ids(text, recorded.role) for text in texts)
        return actual in expected


def renamed(data: Any, changes: Mapping[str, str]) -> Any:
    """Replace whole words in text, or in all the text of JSON data."""
    if isinstance(data, str):
        return _WORD.sub(lambda word: changes.get(word[0], word[0]), data)
    if isinstance(data, list):
        return [renamed(item, changes) for item in data]
    if isinstance(data, dict):
        return {key: renamed(value, changes) for key, value in data.items()}
    if type(data) in (int, float) and re.fullmatch(r"-?\d+(\.\d+)?", changes.get(str(data), "")):
        number = changes[str(data)]
        return float(number) if "." in number else int(number)
    return data


def _shape(transcript: Transcript) -> Hashable:
    """Leave out older results, which matched when they were new and may have been cut since."""
    replies = [index for index, entry in enumerate(transcript) if entry.role == "model"]
    shape: list[Hashable] = []
    for index, (role, text) in enumerate(transcript):
        is_new_result = role == "result" and index > (replies[-1] if replies else 0)
        is_compared = role == "model" or is_new_result
        shape.append((role, *sorted(_masked(text))) if is_compared else role)
    return tuple(shape)


def _masked(text: str) -> Iterator[str]:
    return ("#" if _is_value(word) else word for word in _WORD.findall(text))


def _is_value(word: str) -> bool:
    return word in _TIME_WORDS or bool(_VALUE.search(word[:100]))


def _without_times_and_ids(text: str, role: str) -> str:
    text = _TIME_OR_ID.sub("#", text)
    return _DATE.sub("#", text) if role == "instructions" else text


def _words_in(transcript: Transcript) -> set[str]:
    return {word for entry in transcript for word in _WORD.findall(entry.text)}


def _changed_values(recorded: Transcript, request: Transcript) -> dict[str, str]:
    """Pair each value that is gone with the one in its place, if that is always the same one."""
    successors: dict[str, set[str]] = defaultdict(set)
    for old, new in zip(recorded, request, strict=True):
        if old != new and list(_masked(old.text)) == list(_masked(new.text)):
            pairs = zip(_WORD.findall(old.text), _WORD.findall(new.text), strict=True)
            for before, after in pairs:
                successors[before].add(after)
    remaining = _words_in(request)
    return {
        before: after.pop()
        for before, after in successors.items()
        if len(after) == 1 and before not in remaining and len(before) >= _SHORTEST_RENAMED
    }


def _lines(transcript: Transcript) -> list[str]:
    return [f"{role}: {line}" for role, text in transcript for line in text.split("\n")]
