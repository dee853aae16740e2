"""Has Python show the links of which a read-only mount is made as the files that they stand for.

Otherwise `resolve` would leave the folder, `tarfile` would archive no contents, and code that skips
links would find nothing. This protects nothing: the kernel does that.
"""

import os
import stat
from collections.abc import Callable, Container
from contextlib import suppress
from typing import Any

from sandbox._guest.confinement.os_functions import Entries, wrap
from sandbox._wire.folders import READ_ONLY_FOLDER

_status_of = os.stat


class _File:
    """Takes the place of a link's `os.DirEntry`. It knows its type, which saves a system call."""

    __slots__ = ("_entry", "name", "path")

    def __init__(self, entry: os.DirEntry[Any]) -> None:
        self._entry, self.name, self.path = entry, entry.name, entry.path

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return repr(self._entry)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return True

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return False

    is_symlink = is_junction = is_dir

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return self._entry.stat()

    def inode(self) -> int:
        return self._entry.stat().st_ino


def hide_links(but: Container[int]) -> None:
    """`but` has the inode numbers of the links that are links in the original too."""

    def status(original: Callable[..., os.stat_result], path: Any, **options: Any) -> object:
        found = original(path, **options)
        if stat.S_ISLNK(found.st_mode) and found.st_ino not in but:
            with suppress(OSError):
                behind = _status_of(path, dir_fd=options.get("dir_fd"))
                return behind if stat.S_ISREG(behind.st_mode) else found
        return found

    def scan(original: Callable[..., Any], path: Any = None) -> object:
        entries = original(path)
        if stat.S_IMODE(_status_of("." if path is None else path).st_mode) != READ_ONLY_FOLDER:
            return entries
        with entries:
            shown = [_File(e) if e.is_symlink() and e.inode() not in but else e for e in entries]
        return Entries(iter(shown))

    wrap("stat", status)
    wrap("lstat", status)
    wrap("scandir", scan)
