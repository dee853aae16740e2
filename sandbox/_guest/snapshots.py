"""What a snapshot is made of in both languages: pieces of bytes, and an index that lists them.

A long piece is a part. The host keeps it under a hash of its bytes, so it is sent and stored again
only when it has changed. `docs/development/formats.md` describes the format.
"""

from collections.abc import Callable, Iterable, Iterator, Set
from hashlib import sha256
from typing import Any, NamedTuple, Protocol, TypeAlias

from sandbox._wire.messages import LARGEST_PART, SMALLEST_PART, VARIABLE

NO_LIMIT = 2**62
Piece: TypeAlias = bytes | str
"""Some bytes, or the key of the part that holds them."""
PieceReader: TypeAlias = Callable[[Iterable[Piece]], Iterator[bytes]]
"""Fetches parts from the host one at a time, so that restoring takes little spare memory."""


class NoRoom(Exception):
    """The host has no room for more of this snapshot."""


class Contents(NamedTuple):
    """What an interpreter has saved."""

    index: Any
    """Plain data, from which the interpreter can restore its variables. It lists the pieces."""
    kept: list[str]
    lost: list[str]
    """What a new guest would not get back exactly."""
    has_dataframes: bool = False


class PieceWriter:
    """Collects the pieces of one snapshot."""

    def __init__(
        self, room: int, on_host: Set[str] = frozenset(), *, keeps_parts: bool = True
    ) -> None:
        self.room = room
        """How many more bytes fit."""
        self._on_host = on_host
        self._keeps_parts = keeps_parts
        self._added: list[tuple[str, int, bytes | memoryview | None]] = []

    def write(self, data: bytes | memoryview) -> list[Piece]:
        """Add some bytes, or raise `NoRoom`. They must not change until the save has ended."""
        if len(data) > self.room:
            raise NoRoom
        if len(data) <= LARGEST_PART:
            return [self._add(data)]
        view = memoryview(data)
        starts = range(0, len(view), LARGEST_PART)
        return [self._add(view[start : start + LARGEST_PART]) for start in starts]

    def mark(self) -> int:
        return len(self._added)

    def take_back(self, mark: int) -> None:
        """Forget all that has been written since `mark()` returned this."""
        self.room += sum(size for _, size, _ in self._added[mark:])
        del self._added[mark:]

    @property
    def parts(self) -> dict[str, bytes | memoryview | None]:
        """Each part's bytes by its key, with `None` for those that the host has."""
        return {key: data for key, _, data in self._added if key}

    def _add(self, data: bytes | memoryview) -> Piece:
        self.room -= len(data)
        if len(data) < SMALLEST_PART:
            self._added.append(("", len(data), None))
            return bytes(data)
        key = VARIABLE + sha256(data).hexdigest()
        is_needed = self._keeps_parts and key not in self._on_host
        self._added.append((key, len(data), data if is_needed else None))
        return key


class State(Protocol):
    """All that an interpreter keeps from one run to the next."""

    def save(self, pieces: PieceWriter, *, in_reply: bool) -> Contents:
        """Save every variable by value. One that cannot be saved, or finds no room, is lost.

        With `in_reply` a run's reply is waiting, and there is little room. It then raises `NoRoom`
        at the first thing that does not fit, or that could take long.
        """

    def restore(
        self, index: Any, read: PieceReader, *, data_only: bool, only: list[str] | None
    ) -> list[str]:
        """Set the variables that were saved, after the setup. Return those that are not exact.

        With `data_only` it loads nothing that could run as code, and the rest is lost.
        """


class OldFormat(Protocol):
    """Reads the snapshots of formats 1 and 2, each of which is given as a list of encodings."""

    def restore(self, encodings: list[bytes], read: PieceReader) -> list[str]:
        """Set the variables. Return any that are lost."""

    def equals(self, encodings: list[bytes], read: PieceReader, left_out: list[str]) -> bool:
        """Say whether the guest's variables, apart from some, are those of the snapshot."""
