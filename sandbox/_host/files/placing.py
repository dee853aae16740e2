"""Builds the folder in which a guest sees a mount. It blocks, and is for a thread to do.

Mounting a file system needs privileges or user namespaces, and a link to a folder is one that
`os.walk` skips. So a read-only mount is real folders with a link to each file, and Landlock lets
the guest read the files behind those links. A writable one is a copy.
"""

import hashlib
import os
import stat
from collections.abc import Collection, Container
from pathlib import Path
from typing import NamedTuple, TypeAlias

from sandbox._host.files.mounts import Mounted, MountEntry, entries_of
from sandbox._host.files.originals import Original
from sandbox._wire.bounds import MB
from sandbox._wire.folders import READ_ONLY_FOLDER, Readable, folders_of

Signature: TypeAlias = tuple[int, int, int, int]


class Placed(NamedTuple):
    """What the guest was given of one mount."""

    copies: dict[str, tuple[Signature, Original]]
    """For a writable mount, each copy as it was made, and what it was made from."""
    withheld: set[str]


def signature(status: os.stat_result) -> Signature:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def build(
    given: Mounted, top: Path, touched: Container[str], held: Collection[str], *, may_link: bool
) -> tuple[Placed, Readable]:
    """Make the folder `top`, which no guest may be able to reach yet.

    It leaves out the files that a snippet has `touched`, of which the host will write those that it
    has `held`. It also leaves out whatever the original has gained in the way of those, which would
    otherwise look as if a snippet had removed it.

    Without `may_link`, nothing stops a write through a link, so even a read-only mount is copied.
    """
    mount, placed, linked = given.mount, Placed({}, set()), []
    source, destination = f"{mount.path}/", f"{top}/"
    is_linked = may_link and not mount.writable
    folders, emptied = [], set[str]()
    needed_as_folders, covered = {f for path in held for f in folders_of(path)}, tuple[str, ...]()
    top.mkdir()
    for entry in entries_of(mount):
        path, kind, _ = entry
        try:
            if covered and path.startswith(covered):
                continue
            if kind == "folder" and path in held:
                covered += (f"{path}/",)
            elif kind == "folder":
                os.mkdir(destination + path)  # noqa: PTH102  (a `Path` for each entry is slow)
                folders.append(path)
            elif kind == "withheld":
                placed.withheld.add(path)
            elif path in touched or path in needed_as_folders:
                emptied.add(path.rpartition("/")[0])
            elif kind == "link":
                placed.copies[path] = _copy_link(entry, source, destination)
            elif not is_linked:
                placed.copies[path] = _copy(source + path, destination + path, mount.writable)
            else:
                os.symlink(source + path, destination + path)  # noqa: PTH211
                linked.append(source + path)
        except FileNotFoundError:  # it has been removed since it was listed
            continue
    for folder in reversed(folders):
        if not mount.writable:
            (top / folder).chmod(READ_ONLY_FOLDER)
        elif folder in emptied and not any((top / folder).iterdir()):
            (top / folder).rmdir()
            emptied.add(folder.rpartition("/")[0])
    if not is_linked:
        return placed if mount.writable else Placed({}, set()), Readable(0, [], [])
    # One rule for the folder would also cover a pipe, a device, or an excluded file made later.
    if not mount.exclude and all(Path(source, path).is_symlink() for path in placed.withheld):
        linked = [source]
    own_links = [inode for (inode, *_), _ in placed.copies.values()]
    return Placed({}, set()), Readable(given.size, [*map(os.fsencode, linked)], own_links)


def _copy(source: str, destination: str, writable: bool) -> tuple[Signature, Original]:
    reading = os.open(source, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        status, digest, size = os.fstat(reading), hashlib.sha256(), 0
        mode = (0o755 if status.st_mode & stat.S_IXUSR else 0o644) & (0o777 if writable else 0o555)
        writing = os.open(destination, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        try:
            while size < status.st_size and (chunk := os.read(reading, min(status.st_size, MB))):
                digest.update(chunk)
                size += len(chunk)
                while chunk:
                    chunk = chunk[os.write(writing, chunk) :]
            # With an old time, even a change in this tick of the clock gives it another signature.
            os.utime(writing, ns=(status.st_atime_ns, status.st_mtime_ns))
            return signature(os.fstat(writing)), Original(digest.digest(), size, status.st_mode)
        finally:
            os.close(writing)
    finally:
        os.close(reading)


def _copy_link(link: MountEntry, source: str, destination: str) -> tuple[Signature, Original]:
    copy = Path(destination, link.path)
    copy.symlink_to(os.path.relpath(destination + link.target, copy.parent))
    text = os.readlink(os.fsencode(source + link.path))  # noqa: PTH115  (`Path` would tidy it)
    return signature(copy.lstat()), Original.of(text, stat.S_IFLNK)
