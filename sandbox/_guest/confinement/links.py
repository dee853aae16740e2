"""Has Python show the links of which a read-only mount is made as the files that they stand for.

Otherwise `resolve` would leave the folder, `tarfile` would archive no contents, and code that skips
links would find nothing. This protects nothing: the kernel does that.
"""

import os
import stat
from collections.abc import Callable, Container
from contextlib import suppress
from typing import Any

from sandbox._guest.confinement.os_functions import DirEntry, Entries, wrap
from sandbox._wire.folders import READ_ONLY_FOLDER

_status_of = os.stat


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
            return Entries(iter([*map(shown, entries)]))

    def shown(entry: os.DirEntry[Any]) -> object:
        is_hidden = entry.is_symlink() and entry.inode() not in but
        return DirEntry(entry.name, entry.path, stat.S_IFREG, entry.stat) if is_hidden else entry

    wrap("stat", status)
    wrap("lstat", status)
    wrap("scandir", scan)
