"""Reads the snapshots of formats 1 and 2, which hold only data.

One in format 2 is the byte 0xC1 and then a list in MessagePack. Each item is one variable's
encoding, which depends on the language, or else the key of the part that holds that encoding. One
that begins with any other byte is in format 1, and is a single encoding of all the variables.
"""

from sandbox._guest.channel import Channel
from sandbox._guest.interpreter import Interpreter
from sandbox._guest.snapshots import PieceReader
from sandbox._wire.messages import Compare, Compared, Restored
from sandbox._wire.packing import unpack

_MARK = b"\xc1"


def restore(interpreter: Interpreter, channel: Channel, snapshot: bytes) -> Restored:
    lost = interpreter.restore_format_2(_encodings(snapshot, channel), channel.find_part)
    return Restored(lost=lost or [])


def compare(interpreter: Interpreter, channel: Channel, request: Compare) -> Compared:
    try:
        encodings = _encodings(request.snapshot, channel)
        return Compared(interpreter.equals_format_2(encodings, channel.find_part, request.left_out))
    except (MemoryError, RecursionError):
        return Compared(False)


def _encodings(snapshot: bytes, channel: Channel) -> list[bytes]:
    if not snapshot.startswith(_MARK):
        return [snapshot] if snapshot else []
    return list(PieceReader(channel.find_part).read(unpack(snapshot[len(_MARK) :])))
