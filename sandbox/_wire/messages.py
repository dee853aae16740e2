"""The protocol. A frame is a four-byte length and one message in MessagePack.

    worker: Ready | Unavailable
    host:   Open            worker: Restored, if there was a snapshot
    host:   Run             worker: Print and Call, in any number; then Done
                            (the host answers each Call with Return, Raise or Halt)
                            worker: Saved, unless it came with Done
host:   Survey          worker: Surveyed

Values for a worker travel as `Raw`, because each engine decodes them into its own types.
"""

import struct
from typing import Any, Literal, TypeAlias

import msgspec
from msgspec import Raw

Language: TypeAlias = Literal["lua", "python"]
Isolation: TypeAlias = Literal["kernel", "process"]

LENGTH = struct.Struct(">I")
FORK_REQUEST = struct.Struct(">Q?")
"""Sent beside each socket: the worker's memory limit (0 for none), and whether it is a spare."""


class Image(msgspec.Struct, frozen=True):
    """What a fork server loads. Sandboxes with equal images are forked from one server."""

    language: Language
    isolation: Isolation = "kernel"
    imports: tuple[str, ...] = ()
    prelude: str | None = None
    """The path of trusted code, in `language`, that supplies adapters and kinds of data."""


class Interface(msgspec.Struct, frozen=True):
    """The host's names, as snippets see them."""

    functions: dict[str, str | None] = {}
    """Each `name` or `Namespace.name`, and the prelude's adapter that wraps it, if any."""
    namespaces: dict[str, str] = {}
    """Each namespace, and how to use it, for a snippet that gets that wrong."""
    hint: str = ""
    """Said after "'x' is not defined"."""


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


class Survey(Message):
    """Asks whether a fresh worker with the same variables would be no different."""


class Surveyed(Message):
    pristine: bool


class Ready(Message):
    pid: int


class Unavailable(Message):
    cause: str
    lasting: bool = False
    """Whether this server will never make a worker."""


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


ToWorker: TypeAlias = Open | Run | Return | Raise | Halt | Survey
ToHost: TypeAlias = Ready | Unavailable | Restored | Print | Call | Saved | Done | Surveyed

_encode = msgspec.msgpack.Encoder().encode


def frame(message: Message) -> bytes:
    body = _encode(message)
    return LENGTH.pack(len(body)) + body


def sendable(text: str) -> str:
    """Spell out lone surrogates, which MessagePack's strings cannot hold."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
