"""What the host and a guest both know about a working folder: its layout, and how to walk it."""

import ctypes
import math
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from sandbox._wire import bounds
from sandbox._wire.bounds import KB

WORK, TEMPORARY = "work", "tmp"
"""The two parts of a sandbox's folder. Snippets run in the first, and only it is collected."""
READABLE = "readable"
"""A file beside those, with a `Readable` for each mount, in MessagePack."""
TOUCHED = "touched"
"""Another, of three bytes. The supervisor sets the first before each call that could change a file,
and the host clears it. It sets the second once a file may be changed through memory, with no call.
"""
HOST_WROTE = 2
"""The third, which the host sets when it has put files in the folder. The supervisor clears it."""
OUT_OF_THREADS = "out-of-threads"
"""The supervisor makes this file before it kills a guest for which the machine has no thread."""
READ_ONLY_FOLDER = 0o500
BLOCK = 4 * KB
_LANDLOCK_CREATE_RULESET, _ASK_VERSION = 444, 1


class Readable(NamedTuple):
    """What a guest has to know about a mount that is made of links."""

    size: int
    paths: list[bytes]
    """The real paths that it may read. A folder's ends with a slash."""
    own_links: list[int]
    """The inode numbers of the links that are links in the original too."""


def max_files(disk: int | None) -> float:
    """Return how many files and folders fit under a disk limit. Each may waste a block."""
    return max(disk // BLOCK, 16) if disk else math.inf


def folders_of(name: str) -> list[str]:
    parts = name.split("/")
    return ["/".join(parts[:end]) for end in range(1, len(parts))]


def landlock_version() -> int:
    """Return the version of the kernel's Landlock interface, or 0 if it has none."""
    if sys.platform != "linux":
        return 0
    words = map(ctypes.c_long, (_LANDLOCK_CREATE_RULESET, 0, 0, _ASK_VERSION))
    return max(int(ctypes.CDLL(None).syscall(*words)), 0)


@contextmanager
def opened_folder(name: str, parent: int | None = None) -> Iterator[int]:
    """Open a folder, and fail if the last part of its name is a link."""
    folder = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        yield folder
    finally:
        os.close(folder)


def walk(
    folder: int, is_skipped: Callable[[str, os.stat_result], bool], prefix: str = ""
) -> Iterator[tuple[str, os.stat_result | None]]:
    """Yield the name and status of everything in a folder, without following any link.

    A folder that is too deep or cannot be read is yielded a second time, with no status. Only
    what is at the top can be skipped.
    """
    for name in os.listdir(folder):
        try:
            status = os.stat(name, dir_fd=folder, follow_symlinks=False)
            if not prefix and is_skipped(name, status):
                continue
            yield prefix + name, status
            if not stat.S_ISDIR(status.st_mode):
                continue
            if prefix.count("/") >= bounds.FOLDER_DEPTH:
                yield prefix + name, None
                continue
            with opened_folder(name, folder) as inner:
                yield from walk(inner, is_skipped, f"{prefix}{name}/")
        except (FileNotFoundError, NotADirectoryError):  # it was removed or replaced meanwhile
            pass
        except OSError:
            yield prefix + name, None
