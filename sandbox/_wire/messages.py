"""The protocol between the host and a guest.

A frame is a four-byte length followed by one message in MessagePack. The exchanges are:

    The host sends    The guest sends
    --------------    ---------------
    (nothing yet)     Ready. If it cannot start, the host gets Unavailable instead.
    Open              SetupDone, if Open carried a setup or modules.
    Restore           Restored.
    RunCode           Any number of Print, Call, Start, Cancel and Wait, and then Done.
    Save              Saved, and then a Part for each key in it that the host does not hold.
                      The host asks for it after a Done that did not include it.
    CheckCode         CodeChecked.
    Compare           Compared.

The host answers a Call with Return, Raise or Halt. It answers a Wait in the same way for one of the
calls that were begun with Start, or else with TimeUp. It sends nothing unasked, so what a snippet
does depends only on the order of those answers. Only a replay sends answers ahead of time.

A guest may also send ReadFile before any of its replies, and the host answers with FilePiece.
Before Restored or Compared it may send FindPart, and the host answers with Part.

A guest that has read a clock or random bytes sends Readings just before its next Call, Start,
Cancel, Wait, Done or SetupDone. The host may send SkipTime just before any of its own messages.

Values for a guest travel as `Raw`, because each interpreter decodes them into its own types.
"""

import struct
from collections.abc import Iterable
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
from msgspec import Raw

from sandbox._wire.bounds import KB, MB

SHOW = "<show>"
"""The name in the `Call` that shows an image. No function of a user's can have it."""
LAST_CALLS = "<last_calls>"
"""The name in the `Call` that asks for the finished calls of the previous snippet."""
BUILT_IN_CALLS = (SHOW, LAST_CALLS)
ENDS_SNIPPET = "<ends snippet>"
"""An adapter that every Python guest has, for a function whose call ends the snippet.

It shows the open figures first, since a snippet that has been ended can show nothing.
"""
READ_VARIABLE = "<read variable>"
"""The `function` of a `RunCode` that copies the variable that its argument names, or lists all."""
UNKNOWN = "\0<unknown>"
"""Stands for any part of a `WrittenCall`'s arguments that is not known until the snippet runs."""
LENGTH = struct.Struct(">I")
PREFIX = b"\xc1\x03"
"""A snapshot in format 3 begins with this. The next byte says whether it holds a DataFrame."""
PREFIX_WITH_DATAFRAMES = PREFIX + b"\x01"

VARIABLE = "v"
"""A part's key is this letter, followed by the SHA-256 of the part in hexadecimal."""
KEY_LENGTH = 65
SMALLEST_PART = 4 * KB
LARGEST_PART = MB


class Interface(msgspec.Struct, frozen=True):
    """The functions and namespaces that the host defines in a sandbox.

    Each field can be passed to the constructor, and is empty by default.
    """

    functions: dict[str, str | None] = {}
    """Maps each `name` or `Namespace.name` to the prelude's adapter that wraps it, or to `None`."""
    namespaces: dict[str, str | None] = {}
    """Maps each namespace to the advice that a snippet gets if it misuses that namespace.

    Where the advice is `None`, the snippet gets a list of the namespace's functions.
    """
    hint: str = ""
    """A sentence that follows the error "'x' is not defined"."""


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Open(Message):
    interface: Interface
    setup: bytes = b""
    """Source that a new guest runs before it restores any variables."""
    modules: dict[str, bytes] = {}
    """The source of each module that the host provides, by its name."""
    tape: bytes = b""
    """As in `RunCode`, for the setup. The generators are always reseeded before a setup."""


class Restore(Message):
    snapshot: bytes
    data_only: bool = False
    """Whether to leave out all that could run as code, such as functions."""


class RunCode(Message):
    code: bytes
    inputs: Raw
    """A list of `[name, value]` pairs. In a map, Lua would not see the names whose value is nil."""
    number: int = 0
    """The number of this run in its sandbox. The count carries on when a guest is replaced."""
    max_concurrent_calls: int = 1
    """The guest holds back any further calls, because the host would kill it for sending them."""
    function: str = ""
    """The name of a function to call, in place of running `code`. It may have dots."""
    arguments: Raw = Raw(b"\xc0")
    """For `function`, a list of two items: its positional arguments, and a map of its keywords."""
    streams_output: bool = False
    """Whether the host wants `Print` messages for more than the head of the output."""
    tape: bytes = b""
    """The data of this run's `Readings` in the log, joined. The guest plays them first."""
    reseed: bool = False
    """Whether to reseed the random generators that no snippet has seeded, from the tape.

    It is set on each guest's first live run. A tape that is not empty decides this by itself.
    """
    imports: list[str] | None = None
    """In a replay, what the logged run was allowed to import, if this guest is allowed more."""
    lost: list[str] = []
    """In a replay, the variables that the logged run may have had, and that this guest lacks."""
    is_format_2: bool = False
    """Whether this replays a finished run from format 2, which left its figures open and unseen."""
    marker: bytes = b""
    """If it is given, Python marks the dates and decimals in the run's value, as `exact` says."""


class Save(Message):
    """Asks for the last run's snapshot. The guest waits for this, so that saving is not metered."""

    room: int
    """How many bytes the host will keep."""
    held: list[str] = []
    """The keys of the parts that the host has."""


class CheckCode(Message):
    """Asks for the errors that can be found in a snippet without running it."""

    code: bytes
    inputs: list[str] = []
    """The names of the variables that will be set before the snippet runs."""
    is_quick: bool = False
    """Whether to look only for signs of a mistake, and only if the snippet may call the host.

    That leaves out what a run finds before it starts, and does not allow for earlier functions.
    """
    harmless: list[str] = []
    """The host's functions that do not count as calling the host."""


class Return(Message):
    value: Raw
    call: int = 0
    """Which `Start` of the run this answers, counting from 1. It is 0 for a `Call`."""


class Raise(Message):
    name: str
    base: str
    """The nearest built-in exception class, so that `except ValueError` works."""
    message: str
    call: int = 0


class Halt(Message):
    """Answers a call by telling the guest to end the snippet there and keep its variables."""


class TimeUp(Message):
    """Answers a `Wait` during which no call has ended."""


class Readings(Message):
    """What the guest has read from clocks and random sources since it last sent this."""

    data: bytes | None
    """`None` means that this run cannot be replayed, and no more readings follow in it.

    In a live run, the readings have passed `bounds.TAPE_SIZE`. In a replay, the run has gone
    differently: it has left some of its tape unplayed, or it has asked for another kind of reading
    than the tape has next. In that last case the guest sends this at once, and exits.
    """


class SkipTime(Message):
    """Takes the length of a suspension off the guest's monotonic clocks. It is never answered."""

    seconds: float


class Compare(Message):
    """Asks whether the guest's data variables equal a snapshot in format 2."""

    snapshot: bytes
    left_out: list[str] = []
    """The variables that the snapshot does not hold, and so are not compared."""


class Compared(Message):
    same: bool


class Ready(Message):
    pid: int
    libraries: tuple[str, ...] = ()
    """The files and folders of packages that the host is to read for a guest that cannot."""


class Unavailable(Message):
    cause: str
    lasting: bool = False
    """True if the fork server failed to load, so that every later request would fail too."""
    shortage: bool = False
    """True if the cause is a lack of descriptors, processes or memory."""


class Restored(Message):
    kept: list[str] = []
    lost: list[str] = []
    """What the snapshot holds, and this guest could not get back exactly."""


class LostVariableRead(Message):
    """Ends a replayed run that has read one of its `lost` variables. The guest then exits."""

    name: str


class FindPart(Message):
    key: str


class Part(Message):
    data: bytes


class Print(Message):
    """Carries a piece of a run's output. What follows the head goes to an `OutputTail`."""

    text: bytes


class Call(Message):
    name: str
    args: Any
    kwargs: Any


class Start(Call):
    """Begins a call, and does not wait for its answer."""


class CancelStarted(Message):
    """Cancels a call that was begun with `Start`. It is never answered."""

    call: int


class Wait(Message):
    """Asks for the answer to whichever call ends first."""

    seconds: float | None = None


class ReadFile(Message):
    """Asks for a piece of a standard module, or of a file or folder in `Ready.libraries`."""

    path: str
    piece: Annotated[int, msgspec.Meta(ge=0)] = 0


class FilePiece(Message):
    kind: Literal["", "file", "folder"] = ""
    """Empty if there is no such file, or if the guest may not read it."""
    size: int = 0
    modified: float = 0
    data: bytes = b""
    """A folder's contents are its names, with a slash between each two."""


class Saved(Message):
    snapshot: bytes | None
    """In a `Done`, `None` says that all is as in the last `Saved`."""
    lost: list[str]
    kept: list[str] = []
    """The names of the variables in the snapshot, which are lost too if it cannot be restored."""
    parts: list[str] = []
    """The keys of the parts that the snapshot refers to."""


class Failure(msgspec.Struct, array_like=True):
    kind: Literal["syntax", "refused", "runtime", "memory", "mistake"]
    message: str
    line: int | None = None


class Done(Message):
    value: Any = None
    failure: Failure | None = None
    assigned: list[str] = []
    saved: Saved | None = None


class SetupDone(Message):
    failure: Failure | None = None


class WrittenCall(msgspec.Struct, array_like=True):
    """A call to one of the host's functions, as a snippet's source has it. Do not trust it."""

    name: str
    """The function's name."""
    args: list[Any]
    """The positional arguments. `UNKNOWN` stands for each part that is not a literal."""
    kwargs: dict[str, Any]
    """The keyword arguments, in the same form."""
    line: int
    """The line of the call, from 1."""
    has_more: bool
    """Whether any number of arguments may follow, as with `*args` or a last call in Lua."""
    nil_names: list[str]
    """In Lua, the names in the arguments that are not defined, and so were read as nil."""


class CodeChecked(Message):
    failures: list[Failure]
    calls: list[WrittenCall] = []
    """The calls whose arguments the host is to check."""


Answer: TypeAlias = Return | Raise | Halt
Request: TypeAlias = Call | Start | CancelStarted | Wait
ToGuest: TypeAlias = (
    Open
    | Restore
    | RunCode
    | Save
    | Answer
    | TimeUp
    | CheckCode
    | FilePiece
    | Part
    | SkipTime
    | Compare
)
ToHost: TypeAlias = (
    Ready
    | Unavailable
    | Restored
    | Print
    | Request
    | Saved
    | Done
    | FindPart
    | Part
    | LostVariableRead
    | ReadFile
    | SetupDone
    | CodeChecked
    | Readings
    | Compared
)

_LARGE = 2**20
_encode = msgspec.msgpack.Encoder().encode


def frame(message: Message) -> bytes:
    body = _encode(message)
    return LENGTH.pack(len(body)) + body


class RawPieces(list[bytes]):
    """Stands for a `Raw` of these bytes, one after another. Only `frame_in_pieces` can send it."""


def frame_in_pieces(message: Message) -> list[bytes | Raw]:
    """Encode a frame without copying the large values that are already encoded."""
    fields = msgspec.structs.astuple(message)
    for field in fields:
        if type(field) is RawPieces or (type(field) is Raw and len(field) > _LARGE):
            break
    else:
        return [frame(message)]
    pieces: list[bytes | Raw] = [bytes([0x91 + len(fields)]) + _encode(type(message).__name__)]
    for field in fields:
        if type(field) is RawPieces:
            pieces += field
        else:
            pieces.append(field if type(field) is Raw else _encode(field))
    return [LENGTH.pack(sum(map(len, pieces))), *pieces]


def narrowed(snapshot: bytes, names: Iterable[str]) -> bytes:
    """Mark a snapshot as one of which only these variables are restored, unless it is marked.

    After its prefix, it then has a map of `only` and `pieces` in place of its list of pieces.
    """
    prefix, pieces = (
        snapshot[: len(PREFIX_WITH_DATAFRAMES)],
        snapshot[len(PREFIX_WITH_DATAFRAMES) :],
    )
    if pieces.startswith(b"\x82"):
        return snapshot
    return prefix + msgspec.msgpack.encode({"only": sorted(names), "pieces": Raw(pieces)})
