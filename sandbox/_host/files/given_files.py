"""Checks and reads the files that the host gives to a sandbox."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import TypeAlias

from sandbox._wire import bounds
from sandbox._wire.folders import max_files
from sandbox._wire.text import sendable

Files: TypeAlias = Mapping[str, bytes | os.PathLike[str]]


def read_files(files: Files, limit: int | None) -> dict[str, bytes]:
    """Check the names and sizes of some files, and then read those that are given as paths.

    This blocks while it reads.

    Args:
        files: Maps each name in the working folder to its bytes, or to the path of a file or a
            folder. A folder's files get names below its own, or at the top if its name is `"."`.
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


class FileTally:
    """Adds up a folder's files, and raises `ValueError` as soon as they cannot all be in it."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._sizes: dict[str, int] = {}
        self._folders: set[str] = set()
        self._total = 0

    def add(self, name: str, size: int) -> None:
        if name in self._sizes:
            raise ValueError(f"files: the name {name!r} is used twice")
        folders = folders_of(name)
        for clash in (self._sizes.keys() & folders) | (self._folders & {name}):
            raise ValueError(f"files: {clash!r} is the name of both a file and a folder")
        self._folders.update(folders)
        self._resize(name, size)
        if len(self._sizes) + len(self._folders) > (most := max_files(self._limit)):
            raise ValueError(f"files: there are more than the limit of {most:,} files and folders")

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
                f"disk limit of {self._limit:,}"
            )


def folders_of(name: str) -> list[str]:
    parts = name.split("/")
    return ["/".join(parts[:end]) for end in range(1, len(parts))]


def _sources(files: Files) -> Iterator[tuple[str, bytes | Path]]:
    for name, source in files.items():
        if not isinstance(name, str):
            raise TypeError(f"files: a name must be text, not {name!r}")
        if isinstance(source, bytes | bytearray | memoryview):
            yield _checked(name), bytes(source)
        elif not isinstance(source, os.PathLike):
            advice = ": use Path(...) for a path, or .encode() for text" * isinstance(source, str)
            raise TypeError(
                f"files: {name!r} must be bytes or a Path, not {type(source).__name__}{advice}"
            )
        elif Path(source).is_dir():
            _checked(f"{name}/file")
            for path in _files_in(Path(source)):
                yield _checked(f"{name}/{path.relative_to(source)}"), _regular(path)
        else:
            yield _checked(name), _regular(Path(source))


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


def _checked(name: str) -> str:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts:
        raise ValueError(f"files: the name {name!r} leaves the working folder")
    if not path.parts or name.endswith("/") or "\0" in name or sendable(name) != name:
        raise ValueError(f"files: {name!r} is not a name that a file can have")
    if len(path.parts) > bounds.FOLDER_DEPTH or any(
        len(p.encode()) > bounds.FILE_NAME_SIZE for p in path.parts
    ):
        raise ValueError(f"files: the name {name[:100]!r} is too long, or has too many folders")
    return str(path)
