"""Finds how a working folder differs from the host's copy. It blocks, and is for a thread to do."""

import math
import os
import stat
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field

from sandbox._host.base.memory import MemoryAccount
from sandbox._host.files.folder import Version, WorkingFolder, is_regular
from sandbox._host.files.originals import Original
from sandbox._host.files.placing import signature
from sandbox._host.files.session_mounts import SessionMount
from sandbox._wire import bounds
from sandbox._wire.folders import max_files
from sandbox._wire.text import sendable

_CACHES = {"__pycache__", ".cache", ".tmp"}


@dataclass(frozen=True)
class Copy:
    data: bytes
    version: Version | None = None
    """The version on the disk that was last seen to have these bytes."""
    memory: MemoryAccount = field(default_factory=MemoryAccount)


class Scan:
    def __init__(
        self,
        folder: WorkingFolder,
        copies: Mapping[str, Copy],
        mounts: Mapping[str, SessionMount],
        disk: int | None,
    ) -> None:
        self.unchanged: dict[str, Copy] = {}
        self.rewritten: set[str] = set()
        """Those of the unchanged files that have been written again, with the same bytes."""
        self.changed: dict[str, Version] = {}
        self.executable: set[str] = set()
        """Those of the changed files that are."""
        self.left_out: dict[str, str] = {}
        """Maps the name of each file that cannot be collected to the reason."""
        self.gone: list[str] = []
        """The files of mounts that the host has no copy of, and that are no longer there."""
        self._folder, self._copies, self._mounts = folder, copies, mounts
        self._room = disk or math.inf
        self._unseen = {
            name: mount.placed.copies.keys() - mount.originals.keys()
            for name, mount in mounts.items()
            if mount.placed
        }
        # Until a mount is placed, what has its name on the disk is no part of it.
        skipped = {name for name, m in mounts.items() if not (m.mount.writable and m.placed)}
        with closing(folder.entries(skipped)) as entries:
            for count, (name, status) in enumerate(entries):
                if count >= 2 * max_files(disk):  # only an unconfined guest gets this far
                    self.left_out[name] = "it and others are past the limit on the number of files"
                    return
                self._add(name, status)
        unread = tuple(f"{name}/" for name in self.left_out)
        for name in (f"{top}/{path}" for top, paths in self._unseen.items() for path in paths):
            if reason := self._refusal(name):
                self.left_out[name] = reason
            elif not name.startswith(unread):
                self.gone.append(name)

    def read(self, sizes: Mapping[str, int]) -> dict[str, bytes]:
        files = {}
        for name, size in sizes.items():
            try:
                files[name] = self._folder.read(name, size)
            except (FileNotFoundError, NotADirectoryError):  # it was removed or replaced meanwhile
                pass
            except (OSError, MemoryError) as error:
                self.left_out[name] = getattr(error, "strerror", "the host is out of memory")
        return files

    def _add(self, name: str, status: os.stat_result | None) -> None:
        if status is None:
            self.left_out[name] = f"it cannot be read, or is {bounds.FOLDER_DEPTH} folders deep"
            return
        if stat.S_ISDIR(status.st_mode):
            return
        top, _, path = name.partition("/")
        mount = self._mounts.get(top)
        if was_placed := path in self._unseen.get(top, ()):
            assert mount and mount.placed
            self._unseen[top].remove(path)
            placed, original = mount.placed.copies[path]
            if signature(status) == placed or self._is_still(name, status, placed[0], original):
                self._room -= status.st_size
                return
        copy = self._copies.get(name)
        if not is_regular(status):
            if mount and path:
                self.left_out[name] = "it is a link, which cannot be moved"
        elif _is_cache(name) and not (copy or was_placed or (mount and path in mount.originals)):
            return
        elif reason := self._refusal(name):
            self.left_out[name] = reason
        elif status.st_size > self._room:
            self.left_out[name] = f"it is past the disk limit. {bounds.RAISE_THE_DISK_LIMIT}"
        else:
            self._room -= status.st_size
            version = Version.of(status)
            if copy and self._is_same(name, copy, version):
                self.unchanged[name] = Copy(copy.data, version, copy.memory)
                if copy.version and copy.version.changed_at != version.changed_at:
                    self.rewritten.add(name)
            else:
                self.changed[name] = version
                if status.st_mode & stat.S_IXUSR:
                    self.executable.add(name)

    def _refusal(self, name: str) -> str | None:
        top, _, path = name.partition("/")
        if sendable(name) != name:
            return "its name is not UTF-8"
        if top not in self._mounts:
            return None
        return self._mounts[top].refusal(path) if path else "that is the name of a mount"

    def _is_still(self, name: str, status: os.stat_result, inode: int, original: Original) -> bool:
        """Say whether a mount's file has only been written again as it was, or moved back."""
        if not (is_regular(status) and stat.S_ISREG(original.mode)):
            return stat.S_ISLNK(status.st_mode) and status.st_ino == inode
        with suppress(OSError):
            return status.st_size == original.size and self._folder.digest(name) == original.digest
        return False

    def _is_same(self, name: str, copy: Copy, version: Version) -> bool:
        if version.is_settled and version == copy.version:
            return True
        with suppress(OSError):
            return version.size == len(copy.data) and self._folder.holds(name, copy.data)
        return False


def _is_cache(name: str) -> bool:
    """Say whether a file is a library's own: Python's, DuckDB's, or the index of SQLite's log."""
    return name.endswith("-shm") or not _CACHES.isdisjoint(name.split("/")[:-1])
