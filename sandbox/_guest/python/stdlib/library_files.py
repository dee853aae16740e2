"""Has the host read the files of libraries, for a guest that cannot open them."""

import errno
import io
import os
import stat
from collections.abc import Callable
from functools import partial
from typing import IO, Any

from sandbox._guest.channel import Channel
from sandbox._guest.confinement.os_functions import DirEntry, Entries, wrap, wrap_open
from sandbox._wire.libraries import PIECE_SIZE, is_within
from sandbox._wire.messages import FilePiece

_MODES = {"file": stat.S_IFREG | 0o444, "folder": stat.S_IFDIR | 0o555}


class LibraryFiles:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def is_served(self, path: str) -> bool:
        return is_within(path, self._channel.libraries)

    def find(self, path: str) -> "LibraryFile | None":
        """Return a file or a folder, unless it is missing or the host does not hand it out."""
        if not self._channel.connected:
            return None
        first = self._channel.read_file(path, 0)
        return LibraryFile(self._channel, path, first) if first.kind else None

    def install(self) -> None:
        """Have Python's own functions read packages' data files, such as fonts and templates."""
        wrap_open(partial(self._divert, _open))
        wrap("stat", partial(self._divert, _status))
        wrap("lstat", partial(self._divert, _status))
        wrap("listdir", partial(self._divert, _names))
        wrap("scandir", partial(self._divert, _entries))

    def _divert(
        self, diverted: Callable[..., Any], usual: Callable[..., Any], /, *args: Any, **options: Any
    ) -> object:
        if self._channel.connected and args and isinstance(args[0], str | os.PathLike):
            path = os.path.normpath(args[0])
            if isinstance(path, str) and self.is_served(path):
                if not (file := self.find(path)):
                    raise _error(errno.ENOENT, path)
                return diverted(file, *args[1:], **options)
        return usual(*args, **options)


class LibraryFile(io.RawIOBase):
    """It fetches only the pieces that are read, because a font can have tens of megabytes."""

    mode = "rb"

    def __init__(self, channel: Channel, path: str, first: FilePiece) -> None:
        self.name, self.channel = path, channel
        self.kind, self.size, self.modified = first.kind, first.size, first.modified
        self._pieces = {0: first.data}
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self.size)[whence]) < 0:
            raise _error(errno.EINVAL, self.name)
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self.size:
            return 0
        number, start = divmod(self._position, PIECE_SIZE)
        if number not in self._pieces:
            self._pieces[number] = self.channel.read_file(self.name, number).data
        data = self._pieces[number][start : start + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def _open(
    file: LibraryFile,
    mode: str = "r",
    buffering: int = -1,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    *_: object,
    **__: object,
) -> IO[Any]:
    if set(mode) - set("rbt"):
        raise _error(errno.EACCES, file.name)
    if file.kind == "folder":
        raise _error(errno.EISDIR, file.name)
    binary = io.BufferedReader(file)
    return binary if "b" in mode else io.TextIOWrapper(binary, encoding, errors, newline)


def _status(file: LibraryFile, **_: object) -> os.stat_result:
    inode, times = hash(file.name) % 2**63, [file.modified] * 3
    return os.stat_result((_MODES[file.kind], inode, 0, 1, 0, 0, file.size, *times))


def _names(folder: LibraryFile) -> list[str]:
    if folder.kind != "folder":
        raise _error(errno.ENOTDIR, folder.name)
    return [os.fsdecode(name) for name in folder.readall().split(b"/") if name]


def _entries(folder: LibraryFile) -> Entries:
    def entry(name: str) -> DirEntry:
        path = f"{folder.name}/{name}"
        mode = _MODES.get(folder.channel.read_file(path, 0).kind, 0)
        return DirEntry(name, path, mode, partial(os.stat, path))

    return Entries(map(entry, _names(folder)))


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)
