"""The stored format of a log. `docs/development/formats.md` describes it.

Entries are kept in users' databases, so later releases must be able to read them. Never change a
tag, or the meaning or order of fields. A new field goes at the end, with a default. Anything that
an older release would misread needs a new `VERSION`. The tags 3, 4, 5, 8 and 9 are version 1's.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec

VERSION = 2

Sizes: TypeAlias = dict[str, int]
"""Refers by name to bytes that the session holds. The sizes check that they are the right ones."""
Outcome: TypeAlias = Literal["finished", "failed", "not run", "halted", "killed"]


class Log(NamedTuple):
    """An immutable view of a session's log, which can be stored and given to another session.

    It is of use only with the `variables` and `files` that were read at the same moment.
    """

    id: str
    """Changes whenever the log is begun anew. While it is the same, entries are only appended."""
    entries: Sequence[bytes]
    """The entries, in order. This may grow later, and only the first `length` are in the view."""
    length: int
    """How many entries the view has."""


class Unreplayable(Exception):
    """The log cannot bring a guest to where its run had got. The message says why."""


class Entry(msgspec.Struct, array_like=True, gc=False):
    pass


class Begun(Entry, tag=1):
    """The first entry. Any events that come before the first run are the previous snippet's."""

    version: int
    language: str
    runs: int = 0
    """How many runs came before this log. In version 1 this item has another meaning."""


class Declared(Entry, tag=2):
    functions: dict[str, str | None]
    namespaces: dict[str, str | None]
    hint: str
    imports: list[str] | None = None
    """The modules that Python snippets were allowed to import, beyond the standard ones."""


class RunBegan(Entry, tag=6):
    number: int
    code: bytes
    max_concurrent_calls: int
    inputs: dict[str, bytes] = {}
    held_inputs: Sizes = {}
    function: str = ""
    arguments: bytes = b""


class RunEnded(Entry, tag=7):
    outcome: Outcome


class SetUp(Entry, tag=10):
    """Says which setup and modules the guest had."""

    digest: bytes
    readings: bytes
    """What the setup read from clocks and random sources, so that it gives the same again."""


class Replaced(Entry, tag=11):
    """Holds a file or an input as the unfinished run found it, since the host has replaced it."""

    kind: Literal["file", "input"]
    name: str
    data: bytes | None


# The entries from here on are events, which belong to the run that they are in.
FIRST_EVENT_TAG = 32


class Called(Entry, tag=32):
    number: int
    name: str
    is_started: bool
    """Whether the snippet kept running. If not, the answer was delivered as it came."""
    arguments: memoryview
    """The positional arguments, followed by the keywords. For an image, only their SHA-256."""


class Returned(Entry, tag=33):
    number: int
    value: memoryview


class Raised(Entry, tag=34):
    number: int
    name: str
    base: str
    message: str


class EndedSnippet(Entry, tag=35):
    number: int


class Delivered(Entry, tag=36):
    number: int


class TimeRanOut(Entry, tag=37):
    pass


class CallCancelled(Entry, tag=38):
    number: int


class Read(Entry, tag=39):
    """Readings of clocks and random sources."""

    data: bytes


class RunSuspended(Entry, tag=40):
    """The run was suspended here, and what it had printed and shown was reported."""

    output: bytes = b""
    """The SHA-256 of the text that was reported."""


class RunIncomplete(Entry, tag=41):
    """This run cannot be replayed."""

    reason: str
    has_calls: bool = True
    """If not, the calls that had ended by now are missing."""


class Printed(Entry, tag=42):
    """Comes just before a call, if the run has printed since the last one."""

    output: bytes
    """The SHA-256 of all that the run had printed."""


_Event: TypeAlias = (
    Called
    | Returned
    | Raised
    | EndedSnippet
    | Delivered
    | TimeRanOut
    | CallCancelled
    | Read
    | RunSuspended
)
_Other: TypeAlias = Begun | Declared | RunBegan | RunEnded | SetUp | Replaced

DAMAGED = "its log is damaged"
encode = msgspec.msgpack.Encoder().encode
_decoder = msgspec.msgpack.Decoder(_Event | RunIncomplete | Printed | _Other)


def decode(entry: bytes, decoder: msgspec.msgpack.Decoder[Any] = _decoder) -> Entry:
    """Decode an entry. The values in it stay encoded."""
    try:
        decoded: Entry = decoder.decode(entry)
    except (msgspec.DecodeError, ValueError, TypeError, RecursionError):
        raise Unreplayable(DAMAGED) from None
    return decoded


def is_event(entry: bytes) -> bool:
    return len(entry) > 1 and entry[1] >= FIRST_EVENT_TAG


def tags_of(*kinds: type[Entry]) -> frozenset[bytes]:
    """Return what the second byte of such entries can be, to pick them without decoding them."""
    return frozenset(encode(kind.__struct_config__.tag) for kind in kinds)
