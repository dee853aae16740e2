"""Keeps the host's snapshot up to date, and encodes only the variables that a run could reach.

A run reaches the variables that it names, and those that share an object with them. If one of them
is opaque, as a function is, the run may have reached any variable, and all of them are encoded.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Set
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from sandbox._guest.interpreter import Interpreter
from sandbox._guest.saved_dataframes import SavedDataFrames
from sandbox._guest.snapshots import (
    LARGEST_OVERHEAD,
    Encode,
    Encoding,
    NoRoom,
    NotData,
    encodings_in,
    item_for,
    pack_snapshot,
    size_of,
)
from sandbox._wire import bounds
from sandbox._wire.messages import Compare, Open, Saved

# A reply waits for no more encoding than the first of these, and carries no more than the second.
_ENCODED_BEFORE_A_REPLY = 2 * bounds.KB
_SNAPSHOT_IN_A_REPLY = 8 * bounds.KB


@dataclass
class _Encoded:
    kept: dict[str, Encoding] = field(default_factory=dict)
    lost: list[str] = field(default_factory=list)
    size: int = 0
    overflowed: bool = False
    """Whether a variable is in `lost` because there was no room for it."""


def _encode_each(names: Iterable[str], encode: Encode, room: int, must_fit: bool) -> _Encoded:
    """With `must_fit`, it raises `NoRoom` as soon as a variable does not."""
    encoded = _Encoded()
    for name in names:
        try:
            encoded.kept[name] = encoding = encode(name, room - encoded.size - LARGEST_OVERHEAD)
            encoded.size += size_of(encoding.data)
        except NotData:
            encoded.lost.append(name)
        except NoRoom:
            if must_fit:
                raise
            encoded.lost.append(name)
            encoded.overflowed = True
    return encoded


class _Contents:
    """What the last snapshot holds, and how its variables are connected."""

    def __init__(self, size_at_overflow: int = 0) -> None:
        self.items: dict[str, bytes | str] = {}
        self.lost: set[str] = set()
        self.size = 0
        self.size_at_overflow = size_at_overflow
        """If a variable has found no room, it may fit once the others take less than this."""
        self._sizes: dict[str, int] = {}
        self._opaque: set[str] = set()
        self._sharers: dict[str, set[str]] = defaultdict(set)

    def reached_from(self, names: Set[str]) -> set[str] | None:
        """Return the variables that these lead to, or `None` if they may lead to any."""
        reached, pending = set(names), list(self._sharers.keys() & names)
        while pending:
            others = self._sharers[pending.pop()] - reached
            reached |= others
            pending += others
        is_known = reached.isdisjoint(self._opaque) and reached.isdisjoint(self.lost)
        return reached if is_known else None

    def size_without(self, names: Collection[str]) -> int:
        return self.size - sum(self._sizes.get(name, 0) for name in names)

    def replace(self, names: Collection[str], encoded: _Encoded) -> dict[str, bytes]:
        """Put new encodings in place of these variables. Return those that have become parts."""
        items, kept, new_parts = self.items, encoded.kept, {}
        self.size = self.size_without(names) + encoded.size
        self.lost.update(encoded.lost)
        # An encoding has to come after those that it refers to.
        order = [name for name in items if name in kept]
        keeps_order = order == list(kept)[: len(order)]
        for name in names:
            self._sizes.pop(name, None)
            self._sharers.pop(name, None)
            if not (keeps_order and name in kept):
                items.pop(name, None)
        for name, (data, refers_to, is_opaque) in kept.items():
            self._sizes[name] = size_of(data)
            items[name] = item = item_for(data)
            if isinstance(item, str):
                new_parts[item] = data
            if is_opaque:
                self._opaque.add(name)
            for other in refers_to:
                self._sharers[name].add(other)
                self._sharers[other].add(name)
        return new_parts


class Saver:
    def __init__(self, interpreter: Interpreter) -> None:
        self._interpreter = interpreter
        self._dataframes = SavedDataFrames()
        self._contents = _Contents()
        self._reached: set[str] | None = None
        """The variables that may have changed since the last save. `None` stands for all."""
        self._on_host = Saved(None, [])
        """Names what the host holds, in the form of a message that changes none of it."""
        self._snapshot_on_host: bytes | None = b""

    def expect_any_change(self) -> None:
        self._reached = None

    def forget_the_hosts_copy(self) -> None:
        self._reached, self._on_host, self._snapshot_on_host = None, Saved(None, []), None
        self._dataframes = SavedDataFrames()

    def save_for_reply(self) -> Saved | None:
        """Save after a run, unless that is enough work to delay the run's reply."""
        named = self._interpreter.named_variables()
        if named is None or self._reached is None or self._reached:
            self._reached = None
        elif named:
            self._reached = self._contents.reached_from(named)
        else:
            return self._on_host
        if len(self._snapshot_on_host or b"") > _SNAPSHOT_IN_A_REPLY:
            return None
        try:
            return self._commit(self._encode(_ENCODED_BEFORE_A_REPLY, 0, must_fit=True))
        except NoRoom:
            return None

    def save(self, room_for_dataframes: int) -> Saved:
        rooms = bounds.SNAPSHOT_SIZE, room_for_dataframes
        if self._reached is not None:
            with suppress(NoRoom):
                return self._commit(self._encode(*rooms, must_fit=True))
        # If the variables compete for room, the order of them all decides which of them get it.
        self._reached = None
        return self._commit(self._encode(*rooms, must_fit=False))

    def restore(self, message: Open) -> None:
        encodings = encodings_in(message.snapshot, message.parts)
        self._interpreter.restore(encodings, partial(self._dataframes.load, message.parts))
        self._note_the_hosts_copy(message)

    def compare(self, message: Compare) -> bool:
        self._dataframes.begin(bounds.DATAFRAMES_SIZE)
        try:
            same = self._equals(message)
        except (MemoryError, RecursionError):
            same = False
        if not same:
            self._dataframes.begin(0)  # which of them the host holds is not known
        self._dataframes.finish()
        self._note_the_hosts_copy(message)
        return same

    def _equals(self, message: Compare) -> bool:
        room, lost = bounds.SNAPSHOT_SIZE, set(message.lost)
        names, encode = self._interpreter.begin_save(None, room, self._dataframes)
        compared = (name for name in names if name not in lost)
        kept = _encode_each(compared, encode, room, must_fit=False).kept
        if pack_snapshot(item_for(each.data) for each in kept.values()) == message.snapshot:
            return True
        names = list(kept)
        del encode, kept  # the comparison needs their memory
        encodings = encodings_in(message.snapshot, message.parts)
        return self._interpreter.equals(names, encodings, self._dataframes)

    def _note_the_hosts_copy(self, message: Open | Compare) -> None:
        self._reached, self._snapshot_on_host = None, message.snapshot
        self._on_host = Saved(None, [], [], dict.fromkeys(message.parts))
        message.parts = {}  # this frees the memory of the host's message

    def _encode(self, room: int, room_for_dataframes: int, must_fit: bool) -> _Encoded:
        """Encode the variables that have been reached."""
        reached = self._reached
        others = 0 if reached is None else self._contents.size_without(reached)
        room = min(room, bounds.SNAPSHOT_SIZE - others)
        self._dataframes.begin(room_for_dataframes, keeps_earlier=reached is not None)
        names, encode = self._interpreter.begin_save(reached, room, self._dataframes)
        encoded = _encode_each(names, encode, room, must_fit)
        if reached is not None and others + encoded.size < self._contents.size_at_overflow:
            raise NoRoom  # a variable that had found no room may fit now, so all are needed
        return encoded

    def _commit(self, encoded: _Encoded) -> Saved:
        """Return the message for a save. From here on, the host is taken to have received it."""
        if self._reached is None:
            self._contents = _Contents(encoded.size if encoded.overflowed else 0)
        contents = self._contents
        new_parts = contents.replace(self._reached or (), encoded)
        parts: dict[str, Any] = {
            key: None if key in self._on_host.parts else new_parts[key]
            for key in contents.items.values()
            if isinstance(key, str)
        }
        parts |= self._dataframes.finish()
        snapshot = pack_snapshot(contents.items.values())
        changed = snapshot if snapshot != self._snapshot_on_host else None
        lost, kept = sorted(contents.lost), list(contents.items)
        # The room for DataFrames depends on the host's memory, so the next save may have more.
        self._reached = None if self._dataframes.overflowed else set()
        self._snapshot_on_host = snapshot
        self._on_host = Saved(None, lost, kept, dict.fromkeys(parts))
        return Saved(changed, lost, kept, parts)
