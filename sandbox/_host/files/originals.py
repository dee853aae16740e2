"""Reads the files in a mount's own folder, following no link on the way to them."""

import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from sandbox._wire.folders import opened_folder


class Original(NamedTuple):
    """Identifies what a file or a link held. These fields are part of the stored format."""

    digest: bytes
    size: int
    mode: int

    @classmethod
    def of(cls, data: bytes, mode: int) -> "Original":
        return cls(hashlib.sha256(data).digest(), len(data), mode)

    def is_same(self, data: bytes | None, mode: int = stat.S_IFREG) -> bool:
        is_alike = stat.S_IFMT(mode) == stat.S_IFMT(self.mode) and len(data or b"") == self.size
        return is_alike and data is not None and hashlib.sha256(data).digest() == self.digest


class Record(msgspec.Struct, frozen=True):
    """Which of a mount's files have been touched. These fields are part of the stored format."""

    originals: dict[str, Original | None] = {}
    """What each was before. A new file has `None`."""
    executable: frozenset[str] = frozenset()
    """The new files that were executable when they appeared, as a script that was moved is."""

    def encoded(self) -> bytes:
        return msgspec.msgpack.encode(self, order="deterministic")


@contextmanager
def parent_of(top: Path, path: str, *, make: bool = False) -> Iterator[tuple[int, str]]:
    """Give the descriptor of the folder that holds `path`, and the last part of that path.

    With `make`, a folder is made in place of whatever else is on the way.
    """
    *folders, last = path.split("/")
    with ExitStack() as stack:
        parent = stack.enter_context(opened_folder(str(top)))
        for folder in folders:
            if make:
                _make_folder(folder, parent)
            parent = stack.enter_context(opened_folder(folder, parent))
        yield parent, last


def _make_folder(name: str, parent: int) -> None:
    with suppress(FileNotFoundError):
        if stat.S_ISDIR(os.stat(name, dir_fd=parent, follow_symlinks=False).st_mode):
            return
        os.unlink(name, dir_fd=parent)
    os.mkdir(name, dir_fd=parent)


def status_of(top: Path, path: str) -> os.stat_result | None:
    """Return `None` if nothing is there, or if the way to it is through a link or a file."""
    try:
        with parent_of(top, path) as (parent, last):
            return os.stat(last, dir_fd=parent, follow_symlinks=False)
    except (FileNotFoundError, NotADirectoryError):
        return None


def read(top: Path, path: str, status: os.stat_result) -> bytes | None:
    """Return the bytes of a file, or the text of a link. Anything else gives `None`."""
    with parent_of(top, path) as (parent, last):
        if stat.S_ISLNK(status.st_mode):
            return os.readlink(os.fsencode(last), dir_fd=parent)
        if not stat.S_ISREG(status.st_mode):
            return None
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with os.fdopen(os.open(last, flags, dir_fd=parent), "rb") as file:
            return file.read(status.st_size + 1)
