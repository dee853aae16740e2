"""Finds the recording of a request, although the values in it change from run to run."""

import calendar
import difflib
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from typing import Any

from orchestrator._testing.transcripts import Transcript, TranscriptEntry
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


class _Text:
    """The forms in which a text is compared. Each is worked out once, however often it is sent."""

    def __init__(self, entry: TranscriptEntry) -> None:
        self._entry = entry

    @cached_property
    def words(self) -> list[str]:
        return _WORD.findall(self._entry.text)

    @cached_property
    def masked(self) -> list[str]:
        return ["#" if _is_value(word) else word for word in self.words]

    @cached_property
    def in_any_order(self) -> str:
        return " ".join(sorted(self.masked))

    @cached_property
    def without_times_and_ids(self) -> TranscriptEntry:
        role, text = self._entry.role, _TIME_OR_ID.sub("#", self._entry.text)
        return TranscriptEntry(role, _DATE.sub("#", text) if role == "instructions" else text)


class Matcher:
    """Results may differ in their values and their order, and the rest only in times and ids."""

    def __init__(self, recorded: Sequence[Transcript]) -> None:
        self._recorded = recorded
        self._text = cache(_Text)
        self._uses: Counter[int] = Counter()
        self._renamed: dict[str, str] = {}
        """What recorded values have turned into. A model may pass one on in a sub-agent's task."""
        self._by_shape: dict[Hashable, set[int]] = defaultdict(set)
        self._by_entry: dict[TranscriptEntry, set[int]] = defaultdict(set)
        for index, transcript in enumerate(recorded):
            self._by_shape[self._shape(transcript)].add(index)
            for entry in _by_the_program(transcript):
                self._by_entry[entry].add(index)
        self._by_form: dict[TranscriptEntry, set[int]] = defaultdict(set)
        """The recordings that have an entry which agrees with this form, or once did."""
        self._entries_with_word: dict[str, set[TranscriptEntry]] = defaultdict(set)
        self._renamed_forms: dict[TranscriptEntry, TranscriptEntry] = {}
        for entry, indexes in self._by_entry.items():
            self._by_form[self._form(entry)] |= indexes
            for word in self._text(entry).words:
                self._entries_with_word[word].add(entry)

    def take(self, request: Transcript) -> tuple[int, dict[str, str]] | None:
        """Return the index of the request's recording, and the values that have replaced its."""
        ranks = {i: (self._recorded[i] != request, self._uses[i]) for i in self._matches(request)}
        if not ranks:
            return None
        first = min(ranks.values())
        best, *tied = sorted(index for index, rank in ranks.items() if rank == first)
        if tied and self._recorded[best] != request:
            words = self._words_in(request)
            best = max(best, *tied, key=lambda i: len(words & self._words_in(self._recorded[i])))
        self._uses[best] += 1
        changes = self._changed_values(self._recorded[best], request)
        self._rename(changes)
        return best, changes

    def difference(self, request: Transcript) -> str:
        """Show how a request differs from the nearest one that was recorded."""
        words = self._words_in(request)

        def nearness(recorded: Transcript) -> tuple[bool, int, int]:
            same = sum(old == new for old, new in zip(recorded, request, strict=False))
            return len(recorded) == len(request), same, -len(words ^ self._words_in(recorded))

        same_agent = [each for each in self._recorded if each[0] == request[0]]
        nearest = max(same_agent or self._recorded, key=nearness, default=())
        lines = difflib.unified_diff(
            _lines(nearest), _lines(request), "recorded", "requested", n=1, lineterm=""
        )
        return "\n".join(cut(line, _LONGEST_LINE) for line in list(lines)[:_MOST_LINES])

    def _matches(self, request: Transcript) -> list[int]:
        groups = [self._by_form.get(self._form(each), set()) for each in _by_the_program(request)]
        groups.append(self._by_shape.get(self._shape(request), set()))
        candidates = set.intersection(*sorted(groups, key=len))
        return [i for i in candidates if all(map(self._agrees, self._recorded[i], request))]

    def _agrees(self, recorded: TranscriptEntry, requested: TranscriptEntry) -> bool:
        if recorded == requested or recorded.role not in _WRITTEN_BY_THE_PROGRAM:
            return True
        return self._form(requested) in (self._form(recorded), self._renamed_forms.get(recorded))

    def _form(self, entry: TranscriptEntry) -> TranscriptEntry:
        return self._text(entry).without_times_and_ids

    def _rename(self, changes: Mapping[str, str]) -> None:
        words = [old for old, new in changes.items() if self._renamed.get(old) != new]
        self._renamed |= changes
        for entry in {each for word in words for each in self._entries_with_word.get(word, ())}:
            form = self._form(TranscriptEntry(entry.role, renamed(entry.text, self._renamed)))
            self._renamed_forms[entry] = form
            self._by_form[form] |= self._by_entry[entry]

    def _shape(self, transcript: Transcript) -> Hashable:
        """Leave out older results, which matched when they were new and may have been cut since."""
        replies = [index for index, entry in enumerate(transcript) if entry.role == "model"]
        shape: list[Hashable] = []
        for index, entry in enumerate(transcript):
            is_new_result = entry.role == "result" and index > (replies[-1] if replies else 0)
            is_compared = entry.role == "model" or is_new_result
            shape += entry.role, self._text(entry).in_any_order if is_compared else None
        return tuple(shape)

    def _words_in(self, transcript: Transcript) -> set[str]:
        return set[str]().union(*(self._text(entry).words for entry in transcript))

    def _changed_values(self, recorded: Transcript, request: Transcript) -> dict[str, str]:
        """Pair each value that is gone with the one in its place, if that is always the same."""
        successors: dict[str, set[str]] = defaultdict(set)
        for old, new in zip(recorded, request, strict=True):
            if old != new and self._text(old).masked == self._text(new).masked:
                for before, after in zip(self._text(old).words, self._text(new).words, strict=True):
                    successors[before].add(after)
        remaining = self._words_in(request) if successors else set()
        return {
            before: after.pop()
            for before, after in successors.items()
            if len(after) == 1 and before not in remaining and len(before) >= _SHORTEST_RENAMED
        }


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


def _by_the_program(transcript: Transcript) -> Iterator[TranscriptEntry]:
    return (entry for entry in transcript if entry.role in _WRITTEN_BY_THE_PROGRAM)


def _is_value(word: str) -> bool:
    return word in _TIME_WORDS or bool(_VALUE.search(word[:100]))


def _lines(transcript: Transcript) -> list[str]:
    return [f"{role}: {line}" for role, text in transcript for line in text.split("\n")]
