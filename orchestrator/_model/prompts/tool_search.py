"""Ranks functions by how well they match some words, with BM25 over several fields."""

import functools
import heapq
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from sandbox.embedding import pause

_FIELD_LENGTH = 1000
_QUERY_LENGTH = 300
_SATURATION = 2.5
_LENGTH_EFFECT = 0.6
_RELATED_WEIGHT = 0.85
_SHORTEST_PREFIX = 4
# Chinese and Japanese have no spaces, so each of their characters is a word.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\d_\u3040-\u30ff\u3400-\u9fff]+|\d+")
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_PLURAL = re.compile(r"(?<=..[^su])s$")
_ENDING = re.compile(r"(?<=...)(?:ing|ed|ion|ment|e)$")
_DOUBLED = re.compile(r"(?<=..)([^\d])\1$")
_FILLERS = frozenset(
    "a about an and any are as at be by can do does for from how i in into is it its me my of on "  # noqa: SIM905
    "one or so some that the their this to what when which who with".split()
)
_SAME_VERBS = (
    "create add new make register",
    "delete remove erase drop destroy",
    "get read fetch retrieve show describe download",
    "list all show enumerate",
    "update change edit modify set put",
    "search find query lookup",
    "send post publish",
    "put upload write save store",
    "run execute invoke start",
    "stop cancel abort end",
)


class Document(NamedTuple):
    name: str
    summary: str
    details: str


_WEIGHTS = (4.0, 1.5, 0.4)
"""How much a word counts in each field of a `Document`."""


def words_in(text: str) -> Iterator[str]:
    for word in _WORD.findall(_HUMP.sub(" ", text[:_FIELD_LENGTH]).casefold()):
        if word not in _FILLERS:
            yield word


def _stem(word: str) -> str:
    """Reduce the forms of an English word to one: `policy` and `policies` both give `polici`."""
    word = _DOUBLED.sub(r"\1", _ENDING.sub("", _PLURAL.sub("", word)))
    return word[:-1] + "i" if word.endswith("y") else word


_VERB_GROUPS = [frozenset(map(_stem, group.split())) for group in _SAME_VERBS]


class SearchIndex:
    """The words of some documents. A server chooses how many there are, so use `in_slices`."""

    def __init__(self, documents: Iterable[Document]) -> None:
        stem_of = functools.cache(_stem)
        counted = []
        for document in documents:
            pause()
            counted.append([Counter(map(stem_of, words_in(text))) for text in document])
        self._count = len(counted)
        self._names = [frozenset(fields[0]) for fields in counted]
        self._postings: dict[str, dict[int, float]] = defaultdict(dict)
        """For each stem, how often each document has it, weighted by field and by length."""
        for field, weight in enumerate(_WEIGHTS):
            self._add_field([fields[field] for fields in counted], weight)

    def _add_field(self, texts: Sequence[Counter[str]], weight: float) -> None:
        average = sum(text.total() for text in texts) / max(len(texts), 1) or 1
        for index, text in enumerate(texts):
            pause()
            scale = weight / (1 - _LENGTH_EFFECT + _LENGTH_EFFECT * text.total() / average)
            for stem, count in text.items():
                posting = self._postings[stem]
                posting[index] = posting.get(index, 0) + count * scale

    def search(self, query: str, count: int) -> list[int]:
        """Return the positions of the documents that match best, with the best first."""
        scores: dict[int, float] = defaultdict(float)
        matched = set[str]()
        for word in dict.fromkeys(words_in(query[:_QUERY_LENGTH])):
            best: dict[int, float] = {}  # a word counts once, however many of its forms match
            for form, weight in self._forms_of(word):
                pause()
                matched.add(form)
                for index, score in self._scores_for(form):
                    best[index] = max(best.get(index, 0), weight * score)
            for index, score in best.items():
                scores[index] += score
        for index in scores:
            # "delete bucket" means `delete_bucket` sooner than `delete_bucket_policy`.
            name = self._names[index]
            scores[index] *= 1 + len(name & matched) / (2 * len(name) or 1)
        return heapq.nsmallest(count, scores, key=lambda index: (-scores[index], index))

    def _forms_of(self, word: str) -> Iterator[tuple[str, float]]:
        """Yield its stem, the verbs that mean the same, and the longer words that it begins."""
        stem = _stem(word)
        yield stem, 1
        for group in _VERB_GROUPS:
            yield from ((other, _RELATED_WEIGHT) for other in group if stem in group)
        for known in self._postings if len(word) >= _SHORTEST_PREFIX else ():
            if known.startswith(word):
                yield known, _RELATED_WEIGHT

    def _scores_for(self, stem: str) -> Iterator[tuple[int, float]]:
        posting = self._postings.get(stem, {})
        rarity = math.log(1 + (self._count - len(posting) + 0.5) / (len(posting) + 0.5))
        for index, frequency in posting.items():
            yield index, rarity * frequency / (frequency + _SATURATION)


def topics(names: Iterable[str], count: int) -> list[str]:
    """List the words that these names use most, other than the verbs that every API has."""
    spellings: dict[str, str] = {}
    uses, stem_of = Counter[str](), functools.cache(_stem)
    for name in names:
        pause()
        for word in words_in(name):
            stem = stem_of(word)
            if len(word) > 1 and not word.isdigit() and not any(stem in g for g in _VERB_GROUPS):
                spellings.setdefault(stem, word)
                uses[stem] += 1
    return [spellings[stem] for stem, _ in uses.most_common(count)]
