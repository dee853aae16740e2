"""The protocol. A frame is a four-byte length and one message in MessagePack.

    guest: Ready | Unavailable
    host:   Open            guest: Restored, if there was a snapshot
    host:   Run             guest: Print and Call, in any number; then Done
                            (the host answers each Call with Return, Raise or Halt)
                            guest: Saved, unless it came with Done
host:   CheckState          guest: StateChecked

Values for a guest travel as `Raw`, because each interpreter decodes them into its own types.
"""

import struct
from typing import Any, Literal, TypeAlias

import msgspec
from msgspec import Raw

Language: TypeAlias = Literal["lua", "python"]
Isolation: TypeAlias = Literal["kernel", "process"]

LENGTH = struct.Struct(">I")
FORK_REQUEST = struct.Struct(">Q?")
"""Sent beside each socket: the guest's memory limit (0 for none), and whether it is a spare."""


class GuestConfig(msgspec.Struct, frozen=True):
    """What a fork server loads. Sandboxes with equal images are forked from one server."""

    language: Language
    isolation: Isolation = "kernel"
    imports: tuple[str, ...] = ()
    prelude: str | None = None
    """The path of trusted code, in `language`, that supplies adapters and kinds of data."""


class Interface(msgspec.Struct, frozen=True):
    """The names that the host defines in a sandbox."""

    functions: dict[str, str | None] = {}
    """Maps each `name` or `Namespace.name` to the prelude's adapter that wraps it, or to `None`."""
    namespaces: dict[str, str | None] = {}
    """Maps each namespace to advice for a snippet that misuses it. `None` lists its functions."""
    hint: str = ""
    """A sentence that follows the error "'x' is not defined"."""


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Open(Message):
    interface: Interface
    snapshot: bytes


class Run(Message):
    code: bytes
    inputs: Raw
    """A list of `[name, value]`: in a map, Lua would not see the names whose value is nil."""
    number: int = 0
    """Counts a sandbox's runs, across its processes."""


class Return(Message):
    value: Raw


class Raise(Message):
    name: str
    base: str
    """The nearest built-in exception class, so that `except ValueError` works."""
    message: str


class Halt(Message):
    """The snippet ends at this call, and keeps its variables."""


class CheckState(Message):
    """Asks whether a fresh guest with the same variables would be no different."""


class StateChecked(Message):
    pristine: bool


class Ready(Message):
    pid: int


class Unavailable(Message):
    cause: str
    lasting: bool = False
    """Whether this server will never make a guest."""


class Restored(Message):
    pass


class Print(Message):
    text: bytes


class Call(Message):
    name: str
    args: Any
    kwargs: Any


class Saved(Message):
    snapshot: bytes | None
    """`None` if it is the same as last time."""
    lost: list[str]


class Failure(msgspec.Struct, array_like=True):
    kind: Literal["syntax", "refused", "runtime", "memory"]
    message: str
    line: int | None = None


class Done(Message):
    value: Any = None
    failure: Failure | None = None
    assigned: list[str] = []
    saved: Saved | None = None


ToGuest: TypeAlias = Open | Run | Return | Raise | Halt | CheckState
ToHost: TypeAlias = Ready | Unavailable | Restored | Print | Call | Saved | Done | StateChecked

_encode = msgspec.msgpack.Encoder().encode


def frame(message: Message) -> bytes:
    body = _encode(message)
    return LENGTH.pack(len(body)) + body


def sendable(text: str) -> str:
    """Spell out lone surrogates, which MessagePack's strings cannot hold."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
