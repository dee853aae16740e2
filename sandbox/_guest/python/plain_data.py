"""Recognizes a value that MessagePack holds exactly, and that so needs no tree in a snapshot.

Such a value is made of lists, dicts, scalars, text and bytes, and has no object in it twice. It is
examined a whole level at a time, because a loop in Python over its items would take far longer.
"""

from collections.abc import Iterable, Iterator, Set
from gc import get_referents
from typing import Any

from sandbox._wire.values import SCALARS

SHORT = 200
"""Text that is shorter than this is written out each time, and so loses its identity."""
_TEXTS = frozenset({str, bytes})
_CONTAINERS = frozenset({list, dict})
_MOST_LEVELS = 50
_ROOM_FOR_KEYS = 4
"""The keys' size is only estimated, so it may come to this many times the room."""


def ids_if_plain(value: Any, room: int, taken: Iterable[Set[int]]) -> set[int] | None:
    """Return the ids of the lists, dicts and long texts in a value.

    It is `None` unless the value is plain, may fit in `room`, and has none of the `taken` ids.
    """
    ids: set[int] = set()
    containers, texts, kinds, key_room = [value], list[Any](), {type(value)}, _ROOM_FOR_KEYS * room
    for _ in range(_MOST_LEVELS if type(value) in _CONTAINERS else 0):
        new, count = {*map(id, containers), *map(id, texts)}, len(containers) + len(texts)
        if len(new) < count or not all(each.isdisjoint(new) for each in (ids, *taken)):
            return None
        ids |= new
        if not containers:
            return ids
        if (room := room - (length := sum(map(len, containers)))) < 0:
            return None
        dicts = _those_of({dict}, containers, kinds & _CONTAINERS)
        # This leaves out a dict's keys only if they are all exactly `str`.
        items = [item for item in get_referents(*containers) if type(item) not in SCALARS]
        kinds = set(map(type, items))
        if not kinds <= _TEXTS | _CONTAINERS:
            return None
        texts = _those_of(_TEXTS, items, kinds)
        lengths = list(map(len, texts))
        key_lengths = [len(key) for key in set().union(*dicts) if type(key) in _TEXTS]
        longest_key = max(key_lengths, default=0)
        room, key_room = room - sum(lengths), key_room - longest_key * length
        if room < 0 or key_room < 0 or longest_key >= SHORT:
            return None
        texts = _long(texts) if max(lengths, default=0) >= SHORT else []
        containers = _those_of(_CONTAINERS, items, kinds)
    return None


def objects_in(value: Any) -> Iterator[list[Any]]:
    """Give a plain value's lists, dicts and long texts by level. Snapshots rely on the order."""
    yield (containers := [value])
    while containers:
        items: list[Any] = []
        for container in containers:
            items += container.values() if type(container) is dict else container
        kinds = set(map(type, items))
        containers = _those_of(_CONTAINERS, items, kinds)
        yield containers + _long(_those_of(_TEXTS, items, kinds))


def _those_of(wanted: Set[type], items: list[Any], kinds: Set[type]) -> list[Any]:
    """Pick out the items of some types. `kinds` are the types of all the items."""
    if kinds <= wanted or kinds.isdisjoint(wanted):
        return items if kinds <= wanted else []
    return [item for item in items if type(item) in wanted]


def _long(texts: list[Any]) -> list[Any]:
    return [text for text in texts if len(text) >= SHORT]
