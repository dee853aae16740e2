"""Sends the host a snapshot of all the variables after each run, and restores them from one."""

from collections import deque
from collections.abc import Iterable, Iterator

import msgspec

from sandbox._guest.channel import Channel
from sandbox._guest.snapshots import NoRoom, OldFormat, Piece, PieceWriter, State
from sandbox._wire.messages import (
    PREFIX,
    PREFIX_WITH_DATAFRAMES,
    SMALLEST_PART,
    Compare,
    Compared,
    Part,
    Restore,
    Restored,
    Save,
    Saved,
)
from sandbox._wire.packing import unpack

_ROOM_IN_A_REPLY = SMALLEST_PART - 1
_PREFIXES = PREFIX + b"\x00", PREFIX_WITH_DATAFRAMES
_UNCHANGED = Saved(None, [])
_SHARE_FOR_THE_INDEX = 1 / 64
_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder().decode


class Saver:
    def __init__(self, state: State, old_format: OldFormat, channel: Channel) -> None:
        self._state = state
        self._old_format = old_format
        self._channel = channel
        self._was_small = True
        """Whether the last snapshot would have fitted in a reply."""
        self._last: Saved | None = None

    def save_in_reply(self) -> Saved | None:
        """Save after a run, unless that is enough work to delay the run's reply."""
        if not self._was_small:
            return None
        try:
            saved = self._saved(PieceWriter(_ROOM_IN_A_REPLY), 0, in_reply=True)
        except NoRoom:
            return None
        last, self._last = self._last, saved
        return _UNCHANGED if saved == last else saved

    def save(self, request: Save) -> None:
        reserved = int(request.room * _SHARE_FOR_THE_INDEX) + SMALLEST_PART
        pieces = PieceWriter(request.room - reserved, set(request.held))
        saved = self._saved(pieces, reserved, in_reply=False)
        self._was_small = not saved.parts and len(saved.snapshot or b"") <= _ROOM_IN_A_REPLY
        self._last = None
        self._channel.send(saved)
        unsent = deque(data for data in pieces.parts.values() if data is not None)
        pieces.take_back(0)
        while unsent:
            # A part may be a view of a whole variable's encoding. Copying it frees that before the
            # last part is sent, at which the host may stop this guest and count its memory.
            self._channel.send(Part(bytes(unsent.popleft())))

    def restore(self, request: Restore) -> Restored:
        if not request.snapshot.startswith(PREFIX):
            encodings = self._old_encodings(request.snapshot)
            return Restored(lost=self._old_format.restore(encodings, self._read))
        listed = _decode(memoryview(request.snapshot)[len(PREFIX_WITH_DATAFRAMES) :])
        listed, only = (
            (listed["pieces"], listed["only"]) if type(listed) is dict else (listed, None)
        )
        clocks, kept, index = _decode(b"".join(self._read(listed)))
        self._channel.tape.never_go_below(clocks)
        self._channel.is_between_runs = True
        try:
            lost = self._state.restore(index, self._read, data_only=request.data_only, only=only)
        finally:
            self._channel.is_between_runs = False
        if only is not None:
            kept, lost = ([name for name in names if name in only] for names in (kept, lost))
        return Restored(kept, lost)

    def compare(self, request: Compare) -> Compared:
        try:
            old = self._old_encodings(request.snapshot)
            return Compared(self._old_format.equals(old, self._read, request.left_out))
        except (MemoryError, RecursionError):
            return Compared(False)

    def _read(self, pieces: Iterable[Piece]) -> Iterator[bytes]:
        return (self._channel.find_part(each) if isinstance(each, str) else each for each in pieces)

    def _old_encodings(self, snapshot: bytes) -> list[bytes]:
        """Split a snapshot in format 1 or 2, which holds only data.

        One in format 2 is the byte 0xC1 and then a list in MessagePack. Each item is one variable's
        encoding, which depends on the language, or else the key of the part that holds it. One that
        begins with any other byte is in format 1, and is a single encoding of all the variables.
        """
        if not snapshot.startswith(b"\xc1"):
            return [snapshot] if snapshot else []
        return list(self._read(unpack(snapshot[1:])))

    def _saved(self, pieces: PieceWriter, reserved: int, *, in_reply: bool) -> Saved:
        """`reserved` is the room that has been held back for the index."""
        clocks = self._channel.tape.last_readings()
        self._channel.is_between_runs = True
        try:
            index, kept, lost, has_dataframes = self._state.save(pieces, in_reply=in_reply)
        finally:
            self._channel.is_between_runs = False
        pieces.room += reserved
        try:
            listed = pieces.write(_encode([clocks, kept, index]))
        except NoRoom:
            if in_reply:
                raise
            pieces.take_back(0)
            return Saved(b"", kept + lost)
        return Saved(_PREFIXES[has_dataframes] + _encode(listed), lost, kept, list(pieces.parts))
