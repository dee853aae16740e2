"""What a snapshot is made of in both languages: pieces of bytes, and an index that lists them.

A long piece is a part. The host keeps it under a hash of its bytes, so it is sent and stored again
only when it has changed. `docs/development/formats.md` describes the format.
"""

from collections.abc import Callable, Iterable, Iterator, Set
from hashlib import sha256
from typing import Any, NamedTuple, TypeAlias

from sandbox._wire.messages import LARGEST_PART, SMALLEST_PART, VARIABLE

Piece: TypeAlias = bytes | str
"""Some bytes, or the key of the part that holds them."""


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


class PieceReader:
    """Fetches parts from the host one at a time, so that restoring takes little spare memory."""

    def __init__(self, fetch_part: Callable[[str], bytes]) -> None:
        self._fetch_part = fetch_part

    def read(self, pieces: Iterable[Piece]) -> Iterator[bytes]:
        for piece in pieces:
            yield self._fetch_part(piece) if isinstance(piece, str) else piece
