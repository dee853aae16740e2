"""The bytes of `Sandbox.dump`. `docs/development/formats.md` describes them.

The host reads only their table of contents. The values in them are decoded inside a guest.
"""

import hashlib
import io
import os
from collections.abc import Iterable, Mapping

import msgspec

from sandbox._host.state.log_entries import Log
from sandbox._host.state.snapshots import SessionState, Variables
from sandbox._wire.forking import Language
from sandbox._wire.messages import LENGTH

_SIGNATURE = b"\x89SANDBOX"
_VERSIONS = (1, 3)
"""A dump in format 2 has the number 1. The two differ only inside the snapshot and the log."""
_CHECKSUM_AT = len(_SIGNATURE) + LENGTH.size
_BODY_AT = _CHECKSUM_AT + hashlib.sha256().digest_size
_DAMAGED = "state is damaged: it has been changed or cut short since `dump` returned it"


class _Contents(msgspec.Struct):
    """Gives the size of each piece. The pieces follow it, in the order of these fields."""

    language: str
    unsaved: list[str]
    snapshot: int
    inputs: dict[str, int]
    parts: dict[str, int]
    files: dict[str, int] | None
    log: list[int]
    mounts: dict[str, bytes] = {}
    """The record of each mount itself, and not its size."""
    timezone: str = "UTC"


def pack_state(language: Language, state: SessionState) -> bytes:
    """Call it in a thread. Hashing and joining large pieces both free the GIL."""
    variables, files = state.variables or Variables(language, b"", []), state.files
    entries = state.log.entries[: state.log.length] if state.log else []
    contents = _Contents(
        language,
        variables.unsaved,
        len(variables.snapshot),
        _sizes(variables.inputs),
        _sizes(variables.parts),
        None if files is None else _sizes(files),
        list(map(len, entries)),
        {name: mounted.record for name, mounted in state.mounts.items()},
        state.timezone,
    )
    table = msgspec.msgpack.encode(contents)
    groups: list[Iterable[bytes]] = [
        [LENGTH.pack(len(table)), table, variables.snapshot],
        *(held.values() for held in (variables.inputs, variables.parts, files or {})),
        entries,
    ]
    pieces, checksum = [piece for group in groups for piece in group], hashlib.sha256()
    for piece in pieces:
        checksum.update(piece)
    return b"".join([_SIGNATURE, LENGTH.pack(_VERSIONS[-1]), checksum.digest(), *pieces])


def unpack_state(language: Language, packed: bytes) -> SessionState:
    body = io.BytesIO(_checked(packed))
    body.seek(_BODY_AT)

    def read(size: int) -> bytes:
        if not 0 <= size <= len(packed) or len(part := body.read(size)) != size:
            raise ValueError(_DAMAGED)
        return part

    def read_each(sizes: dict[str, int]) -> dict[str, bytes]:
        return {name: read(size) for name, size in sizes.items()}

    try:
        table = read(*LENGTH.unpack(read(LENGTH.size)))
        contents = msgspec.msgpack.decode(table, type=_Contents)
    except (msgspec.DecodeError, ValueError, RecursionError):
        raise ValueError(_DAMAGED) from None
    if contents.language != language:
        raise ValueError(
            f"state is from a sandbox whose language is {contents.language[:20]!r}, "
            f"not {language!r}"
        )
    snapshot = read(contents.snapshot)
    inputs, parts = read_each(contents.inputs), read_each(contents.parts)
    files = None if contents.files is None else read_each(contents.files)
    entries = list(map(read, contents.log))
    return SessionState(
        Variables(language, snapshot, contents.unsaved, inputs, parts),
        files,
        Log(os.urandom(16).hex(), entries, len(entries)) if entries else None,
        contents.mounts,
        contents.timezone,
    )


def _checked(packed: bytes) -> bytes:
    if not isinstance(packed, bytes | bytearray | memoryview):
        raise TypeError(f"state must be the bytes from `dump`, not {type(packed).__name__}")
    if not (packed := bytes(packed)).startswith(_SIGNATURE):
        raise ValueError("state is not a sandbox's state: pass the bytes that `dump` returned")
    if len(packed) < _BODY_AT:
        raise ValueError(_DAMAGED)
    if (version := LENGTH.unpack_from(packed, len(_SIGNATURE))[0]) not in _VERSIONS:
        raise ValueError(
            f"state has version {version}, and this release writes {_VERSIONS[-1]}: upgrade it"
        )
    if hashlib.sha256(memoryview(packed)[_BODY_AT:]).digest() != packed[_CHECKSUM_AT:_BODY_AT]:
        raise ValueError(_DAMAGED)
    return packed


def _sizes(parts: Mapping[str, bytes]) -> dict[str, int]:
    return {name: len(part) for name, part in parts.items()}
