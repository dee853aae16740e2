"""Passes the chunks of a snapshot between Lua and the host's pieces.

`snapshot.lua` describes the entries. Each is listed as its id, and the pieces of its header and of
its body.
"""

import io
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from sandbox._guest.lua.requests import RandomState
from sandbox._guest.snapshots import Contents, NoRoom, Piece, PieceReader, PieceWriter
from sandbox._wire.packing import pack

_SCALARS, _FIELDS, _AFTER_AN_ID = b"\xfe", b"\xff", b"\xfd"


class _Entry(NamedTuple):
    id: bytes
    header: list[Piece]
    body: list[Piece]

    @property
    def is_large(self) -> bool:
        return str in map(type, self.header + self.body)


class LuaState:
    def __init__(self, functions: Any, random: RandomState) -> None:
        """`functions` is the table that `snapshot.lua` returns."""
        self._lua = {name.decode(): function for name, function in functions.items()}
        self._random = random
        self._large: list[bytes] = []
        """The large entries of the last snapshot.

        An object belongs to the first entry that holds it. These go first and keep their order, so
        that their pieces do not depend on the other variables.
        """
        # Lua holds a Python object until its next collection. So it gets only these two methods,
        # and what they work on is dropped here as soon as a save or a restore has ended.
        self._emit, self._next_chunk = self._add_chunk, self._take_chunks
        self._pieces, self._entry = PieceWriter(0), _Entry(b"", [], [])
        self._chunks: Iterator[bytes] = iter(())

    def save(self, pieces: PieceWriter, *, in_reply: bool) -> Contents:
        self._pieces, start = pieces, pieces.mark()
        try:
            contents, is_settled = self._save(pieces, in_reply)
            if not is_settled:
                pieces.take_back(start)
                contents, _ = self._save(pieces, in_reply)
            return contents
        finally:
            self._pieces = PieceWriter(0)
            self._lua["release"]()

    def _add_chunk(self, is_header: bool, chunk: bytes) -> bool:
        written = self._entry.header if is_header else self._entry.body
        try:
            written += self._pieces.write(chunk)
        except (NoRoom, MemoryError):
            return False
        return True

    def _save(self, pieces: PieceWriter, in_reply: bool) -> tuple[Contents, bool]:
        """Also return whether the next save, which may have another order, would give the same."""
        joined, scalars = self._lua["begin_save"](self._emit, in_reply)
        if joined is None:
            raise NoRoom
        ids = set(_split(joined))
        first = [each for each in dict.fromkeys((_SCALARS, *self._large)) if each in ids]
        entries, large, is_settled = [], [], True
        kept: set[str] = set()
        lost: set[str] = set()
        for entry_id in first + sorted(ids.difference(first)):
            self._entry = entry = _Entry(entry_id, [], [])
            mark = pieces.mark()
            names = split_names(scalars) if entry_id == _SCALARS else [_name(entry_id)]
            status, refers_to_another = self._lua["write"](entry_id, pieces.room)
            if status == b"ok":
                entries.append(list(entry))
                kept.update(names)
                if entry.is_large:
                    large.append(entry_id)
                    is_settled &= entry_id in first or not refers_to_another
            elif status == b"no room" and in_reply:
                raise NoRoom
            else:
                pieces.take_back(mark)
                lost.update(names)
        has_own_seed, missed = self._lua["finish_save"]()
        lost.update(split_names(missed))
        self._large = large
        index = [self._random.get(), has_own_seed, entries]
        return Contents(index, sorted(kept - lost), sorted(lost)), is_settled

    def restore(
        self, index: Any, read: PieceReader, *, data_only: bool, only: list[str] | None
    ) -> list[str]:
        random_state, has_own_seed, listed = index
        entries = [_Entry(*each) for each in listed]
        if only is not None:  # the other variables may hold parts of these, so they are read too
            entries = [entry for entry in entries if not entry.id.startswith(_FIELDS)]
        wanted = None if only is None else b"\0".join(map(str.encode, ["", *only, ""]))
        try:
            self._lua["begin_restore"](self._next_chunk, data_only)
            for entry in entries:
                self._chunks = read(entry.header + entry.body)
                if not self._lua["read"](entry.id, len(entry.header)) and entry.id == _SCALARS:
                    raise MemoryError
            exact = set(_split(self._lua["finish_restore"](has_own_seed, wanted)))
        finally:
            self._chunks = iter(())
            self._lua["release"]()
        if only is None:
            self._random.set(random_state)
        self._large = [entry.id for entry in entries if entry.is_large]
        return sorted({_name(entry.id) for entry in entries if entry.id not in exact})

    def _take_chunks(self, count: int) -> bytes:
        # `join` would need them all at once, and so twice the memory.
        joined = io.BytesIO()
        joined.writelines(islice(self._chunks, count))
        return joined.getvalue()


class LuaFormat2:
    def __init__(self, functions: Any) -> None:
        """`functions` is the table that `format_2.lua` returns."""
        self._restore, self._equals = functions[b"restore"], functions[b"equals"]

    def restore(self, encodings: list[bytes], read: PieceReader) -> list[str]:
        return sorted(split_names(self._restore(b"".join(encodings))))

    def equals(self, encodings: list[bytes], read: PieceReader, left_out: list[str]) -> bool:
        return bool(self._equals(b"".join(encodings), pack(left_out)))


def split_names(joined: bytes) -> list[str]:
    """Undo `scope.joined`."""
    return [name.decode(errors="replace") for name in _split(joined)] if joined else []


def _split(joined: bytes) -> list[bytes]:
    return joined.split(_AFTER_AN_ID)[:-1]


def _name(entry_id: bytes) -> str:
    return entry_id.removeprefix(_FIELDS).decode()
