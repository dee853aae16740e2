"""Checks and reads the files that the host gives to a sandbox."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeAlias

from sandbox._host.files.mounts import Mount, Mounted, surveyed
from sandbox._wire import bounds
from sandbox._wire.folders import folders_of, max_files
from sandbox._wire.text import sendable

Files: TypeAlias = Mapping[str, bytes | os.PathLike[str] | Mount]


def read_files(files: Files, limit: int | None) -> dict[str, bytes]:
    """Check the names and sizes of some files, and then read those that are given as paths.

    This blocks while it reads.

    Args:
        files: Maps each name in the working folder to its bytes, or to the path of a file or a
            folder. A folder's files get names below its own, or at the top if its name is `"."`.
            A `Mount` is skipped, and is for `read_mounts`.
        limit: The most bytes that they may have together, or `None`. It bounds their number too.

    Returns:
        Each file's bytes, under its relative name with forward slashes.

    Raises:
        TypeError: A name is not text, or a value is neither bytes nor a path.
        ValueError: A name leaves the folder or is used twice, a path cannot be read, or the files
            are past the limit.
    """
    if not isinstance(files, Mapping):
        raise TypeError(f"files must map names to bytes or paths, not be a {type(files).__name__}")
    tally = FileTally(limit)
    try:
        found = {}
        for name, source in _sources(files):
            tally.add(name, source.stat().st_size if isinstance(source, Path) else len(source))
            found[name] = source
        return {name: tally.read(name, source) for name, source in found.items()}
    except OSError as error:
        raise ValueError(f"files: cannot read {error.filename}: {error.strerror}") from error


def read_mounts(files: Files, limit: int | None) -> dict[str, Mounted]:
    """Check and measure the mounts among some files. This blocks while it lists them.

    Args:
        files: As for `read_files`.
        limit: The most bytes that the writable ones may have together, or `None`.

    Raises:
        ValueError: A name is not that of one folder, a folder cannot be read, or one is too large.
    """
    tally, found = FileTally(limit), {}
    for given, mount in files.items() if isinstance(files, Mapping) else ():
        if not isinstance(mount, Mount):
            continue
        if not isinstance(given, str) or given == "." or "/" in (name := checked_name(given)):
            raise ValueError(f"files: a mount needs a plain name, such as 'repo', not {given!r}")
        if name in found:
            raise ValueError(f"files: the name {name!r} is used twice")
        if Path(tempfile.gettempdir()).resolve().is_relative_to(mount.path):
            raise ValueError(f"files: {mount.path} holds the folders of all sandboxes: mount less")
        try:
            found[name] = surveyed(mount, max_files(limit) if mount.writable else bounds.MOUNTED)
        except OSError as error:
            advice = ". Give one file as a Path" * isinstance(error, NotADirectoryError)
            problem = f"files: cannot mount {error.filename}: {error.strerror}{advice}"
            raise ValueError(problem) from error
        tally.add_mount(name, found[name])
    return found


class FileTally:
    """Adds up a folder's files, and raises `ValueError` as soon as they cannot all be in it."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._sizes: dict[str, int] = {}
        self._folders: set[str] = set()
        self._total = self._mounted = 0

    def add(self, name: str, size: int) -> None:
        if name in self._sizes:
            raise ValueError(f"files: the name {name!r} is used twice")
        folders = folders_of(name)
        for clash in (self._sizes.keys() & folders) | (self._folders & {name}):
            raise ValueError(f"files: {clash!r} is the name of both a file and a folder")
        self._folders.update(folders)
        self._resize(name, size)
        if len(self._sizes) + len(self._folders) + self._mounted > (most := max_files(self._limit)):
            raise ValueError(
                f"files: there are more than the limit of {most:,} files and folders, which is one "
                f"for each 4 kB of the disk limit. {bounds.RAISE_THE_DISK_LIMIT}"
            )

    def add_mount(self, name: str, mounted: Mounted) -> None:
        entries = mounted.files + mounted.folders
        if not mounted.mount.writable and entries > bounds.MOUNTED:
            raise ValueError(f"files: {name!r} has over {bounds.MOUNTED:,} files: exclude some")
        if mounted.mount.writable:
            self._mounted += entries
            self.add(name, mounted.size)

    def read(self, name: str, source: bytes | Path) -> bytes:
        if isinstance(source, bytes):
            return source
        with source.open("rb") as file:
            data = file.read(self._sizes[name])
            # The file may have grown, or be one whose size the system does not know.
            data += file.read(self._limit - self._total + 1 if self._limit and file.peek() else -1)
        self._resize(name, len(data))
        return data

    def _resize(self, name: str, size: int) -> None:
        self._total += size - self._sizes.get(name, 0)
        self._sizes[name] = size
        if self._limit is not None and self._total > self._limit:
            raise ValueError(
                f"files: with {name!r} they take {self._total:,} bytes, which is more than the "
                f"disk limit of {self._limit:,}. {bounds.RAISE_THE_DISK_LIMIT}"
            )


def _sources(files: Files) -> Iterator[tuple[str, bytes | Path]]:
    for name, source in files.items():
        if not isinstance(name, str):
            raise TypeError(f"files: a name must be text, not {name!r}")
        if isinstance(source, Mount):
            continue
        if isinstance(source, bytes | bytearray | memoryview):
            yield checked_name(name), bytes(source)
        elif not isinstance(source, os.PathLike):
            advice = ": use Path(...) for a path, or .encode() for text" * isinstance(source, str)
            raise TypeError(
                f"files: {name!r} must be bytes, a Path or a Mount, not {type(source).__name__}"
                f"{advice}"
            )
        elif Path(source).is_dir():
            checked_name(f"{name}/file")
            for path in _files_in(Path(source)):
                yield checked_name(f"{name}/{path.relative_to(source)}"), _regular(path)
        else:
            yield checked_name(name), _regular(Path(source))


def _files_in(top: Path) -> Iterator[Path]:
    waiting = [top]
    while waiting:
        for path in sorted(waiting.pop().iterdir()):
            # Whoever made the folder, such as the author of a repository, may not be trusted.
            if path.is_symlink() and (
                path.is_dir() or not Path(os.path.realpath(path)).is_relative_to(top.resolve())
            ):
                raise ValueError(
                    f"files: {path} is a link to a folder, or to a file outside {top}. Remove it, "
                    "or name the files one by one"
                )
            if path.is_dir():
                waiting.append(path)
            else:
                yield path


def _regular(path: Path) -> Path:
    path.stat()
    if not path.is_file():
        raise ValueError(f"files: {path} is not a regular file")
    return path


def checked_name(name: str) -> str:
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if name.startswith("/") or ".." in parts:
        raise ValueError(f"files: the name {name!r} leaves the working folder")
    if not parts or name.endswith("/") or "\0" in name or sendable(name) != name:
        raise ValueError(f"files: {name!r} is not a name that a file can have")
    longest = max(map(len, name.encode().split(b"/")))
    if len(parts) > bounds.FOLDER_DEPTH or longest > bounds.FILE_NAME_SIZE:
        raise ValueError(f"files: the name {name[:100]!r} is too long, or has too many folders")
    return "/".join(parts)
