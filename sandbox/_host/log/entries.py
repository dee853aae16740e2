"""The stored format of a log. `docs/replay.md` describes it.

Entries are kept in users' databases, so later releases must be able to read them. Never change a
tag, or the meaning or order of fields. A new field goes at the end, with a default. Anything that
an older release would misread needs a new `VERSION`.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import msgspec

VERSION = 1

Holding: TypeAlias = Literal["snapshot", "part", "input", "file"]
"""The kinds of bytes that a session holds anyway, and that the log therefore only refers to."""
Sizes: TypeAlias = dict[str, int]
"""Refers to some of those by name. The sizes are a check that they are the right ones."""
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
    """The log cannot bring a guest back. The message says why."""


class Entry(msgspec.Struct, array_like=True, gc=False):
    pass


class Begun(Entry, tag=1):
    """The first entry. Any events that follow it at once are those of the snippet before it."""

    version: int
    language: str
    snapshot: int = 0
    parts: Sizes = {}
    inputs: Sizes = {}
    files: Sizes = {}
    missing: list[str] = []
    """The variables that the guest had, or had lost, and that this base does not hold."""
    setup_readings: bytes = b""


class Declared(Entry, tag=2):
    functions: dict[str, str | None]
    namespaces: dict[str, str | None]
    hint: str
    imports: list[str] | None = None
    """The modules that Python snippets were allowed to import, beyond the standard ones."""


class FilesChanged(Entry, tag=3):
    """The host changes the folder before the next run."""

    written: Sizes
    removed: list[str] = []
    in_place: bool = False


class InputsAdded(Entry, tag=4):
    names: list[str]


class Replaced(Entry, tag=5):
    """Holds bytes that earlier entries refer to, and that the session no longer has."""

    kind: Holding
    name: str
    data: memoryview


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
    cpu_time: float = 0
    redefined: list[str] = []
    """The names that were missing from the base, and that this run has set."""


class HiddenState(Entry, tag=8):
    """The guest has state outside its variables, such as a seeded random generator."""


class HistoryDropped(Entry, tag=9):
    """The runs that have ended cannot be replayed."""

    reason: str


# The entries from here on are events, which belong to the run that they are in.
FIRST_EVENT_TAG = 32


class Called(Entry, tag=32):
    number: int
    name: str
    is_started: bool
    """Whether the snippet went on meanwhile. If not, the answer was delivered as it came."""
    arguments: memoryview
    """The list of positional arguments, followed by the map of keywords."""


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


class Cancelled(Entry, tag=38):
    number: int


class Read(Entry, tag=39):
    """Readings of clocks and random sources."""

    data: bytes


class Paused(Entry, tag=40):
    """The run was suspended here, and what it had printed and shown was reported."""


class RunIncomplete(Entry, tag=41):
    """This run cannot be replayed."""

    reason: str
    has_calls: bool = True
    """If not, `Called` has no arguments, and `Cancelled` stands for any end of a call."""


_Event: TypeAlias = (
    Called | Returned | Raised | EndedSnippet | Delivered | TimeRanOut | Cancelled | Read | Paused
)
_Any: TypeAlias = (
    Begun
    | Declared
    | FilesChanged
    | InputsAdded
    | Replaced
    | RunBegan
    | RunEnded
    | HiddenState
    | HistoryDropped
    | RunIncomplete
    | _Event
)

DAMAGED = "its log is damaged"
encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(_Any).decode
_INCOMPLETE_TAG = RunIncomplete.__struct_config__.tag


def decode(entry: bytes) -> Entry:
    """Decode an entry. The values in it stay encoded."""
    try:
        decoded: Entry = _decode(entry)
    except (msgspec.DecodeError, ValueError, TypeError, RecursionError):
        raise Unreplayable(DAMAGED) from None
    return decoded


def is_event(entry: bytes) -> bool:
    return len(entry) > 1 and entry[1] >= FIRST_EVENT_TAG


def is_in_outline(entry: bytes) -> bool:
    """Say, without decoding an entry, whether it is needed to tell what a replay could do."""
    return not is_event(entry) or entry[1] == _INCOMPLETE_TAG
