"""A guest's standard output and standard error, which both go to the host, and its open files."""

import builtins
import codecs
import io
import sys
import weakref
from collections.abc import Callable
from functools import partial, wraps
from typing import IO, Any

from sandbox._guest.channel import Channel
from sandbox._guest.confinement.os_functions import wrap, wrap_open
from sandbox._guest.missing_files import MissingFiles
from sandbox._wire.text import sendable

_DESCRIPTORS = {1: "<stdout>", 2: "<stderr>"}
_REPLACE_SURROGATES = "sandbox.replace"
_SCALARS = frozenset({str, int, float, bool, type(None)})
"""Turning one of these into text runs no code of a snippet."""


class Streams:
    """Replaces `sys.stdout`, `sys.stderr` and the other ways of writing to their descriptors."""

    def __init__(self, channel: Channel) -> None:
        self._print = channel.print
        self._held: list[bytes] | None = None
        codecs.register_error(_REPLACE_SURROGATES, _replace_surrogates)
        for descriptor, name in ((1, "stdout"), (2, "stderr")):
            stream = self._open(descriptor, "w")
            vars(sys).update({name: stream, f"__{name}__": stream})
        wrap("write", partial(_divert, self._write))
        wrap_open(partial(_divert, self._open))

    def printer(self) -> Callable[..., None]:
        """Return a `print` that sends one message, and not one for each value and separator."""
        plain_print, stdout, send = builtins.print, sys.stdout, self._print
        attributes = vars(stdout)
        unchanged = len(attributes)

        @wraps(plain_print)
        def print(*values: Any, **options: Any) -> None:
            # The usual call does without the stream, which would run Python for each piece.
            if (
                not options
                and sys.stdout is stdout
                and len(attributes) == unchanged
                and self._held is None
            ):
                try:
                    if len(values) == 1 and type(values[0]) is str:
                        return send(f"{values[0]}\n".encode())
                    if _SCALARS.issuperset(map(type, values)):
                        return send(f"{' '.join(map(str, values))}\n".encode())
                except ValueError:  # a surrogate, or an integer with too many digits
                    pass
            self._held = self._held or []
            try:
                plain_print(*values, **options)
            finally:
                held, self._held = self._held, None
                if held:
                    send(b"".join(held))

        return print

    def _write(self, descriptor: int, data: bytes) -> int:
        if type(data) is not bytes:
            data = bytes(memoryview(data))
        if self._held is None:
            self._print(data)
        else:
            self._held.append(data)
        return len(data)

    def _open(self, descriptor: int, mode: str = "r", *_: object, **__: object) -> io.IOBase:
        binary: Any = _Output(descriptor, self._write)
        if "b" in mode:
            return binary  # type: ignore[no-any-return]
        text = io.TextIOWrapper(binary, "utf-8", _REPLACE_SURROGATES, "\n", write_through=True)
        vars(text).update(mode="w", reconfigure=partial(_reconfigure, text))
        return text


def _divert(
    diverted: Callable[..., Any],
    usual: Callable[..., Any],
    /,
    file: Any,
    *args: Any,
    **options: Any,
) -> object:
    """The real descriptors lead to /dev/null, where the output would be lost without a sign."""
    is_output = type(file) is int and file in _DESCRIPTORS
    return (diverted if is_output else usual)(file, *args, **options)


class _Output(io.BufferedIOBase):
    mode = "wb"

    def __init__(self, descriptor: int, write: Callable[[int, bytes], int]) -> None:
        self.name = _DESCRIPTORS[descriptor]
        self._descriptor = descriptor
        self._write = write

    def write(self, data: Any) -> int:
        return self._write(self._descriptor, data)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def close(self) -> None:
        """Stay open, because later snippets print here too."""


def _reconfigure(stream: io.TextIOWrapper, **settings: Any) -> None:
    """Leave a new attribute on the stream, which tells `print` that it has to go through it."""
    vars(stream)["_is_reconfigured"] = True
    io.TextIOWrapper.reconfigure(stream, **settings)


def _replace_surrogates(error: UnicodeError) -> tuple[bytes, int]:
    assert isinstance(error, UnicodeEncodeError)
    return sendable(error.object[error.start : error.end]).encode(), error.end


class OpenFiles:
    """Replaces `open`, to flush what a snippet leaves open as Python does when a script exits."""

    def __init__(self, missing: MissingFiles) -> None:
        self._files: weakref.WeakSet[IO[Any]] = weakref.WeakSet()
        self._missing = missing
        wrap_open(self._open)

    def _open(self, usual: Callable[..., IO[Any]], /, *args: Any, **options: Any) -> IO[Any]:
        try:
            self._files.add(file := usual(*args, **options))
        except FileNotFoundError as error:
            if isinstance(name := error.filename, str) and (hint := self._missing.after_miss(name)):
                error.strerror = f"{error.strerror} ({hint})"
            raise
        return file

    def flush(self) -> None:
        """Flush every file, and then raise the first error. A file is reported only once."""
        errors = []
        for file in list(self._files):
            try:
                file.flush()
            except ValueError:  # it is closed
                self._files.discard(file)
            except OSError as error:
                self._files.discard(file)
                errors.append(OSError(error.errno, error.strerror, file.name))
        if errors:
            raise errors[0]
