"""Replaces `open` and the functions of `os`, so that libraries and snapshots notice nothing."""

import builtins
import functools
import io
import os
import stat
from collections.abc import Callable, Iterator
from typing import Any, Self


def wrap(name: str, wrapper: Callable[..., object]) -> None:
    """Have a function call `wrapper`, with the original function before its own arguments."""
    original = getattr(os, name)
    wrapped = _wrapped(original, wrapper)
    wrapped.__module__ = "os"  # so that a snapshot saves it by name
    for functions in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
        if original in functions:
            functions.add(wrapped)
    setattr(os, name, wrapped)


def wrap_open(wrapper: Callable[..., object]) -> None:
    vars(io)["open"] = vars(builtins)["open"] = _wrapped(io.open, wrapper)


def _wrapped(original: Callable[..., Any], wrapper: Callable[..., object]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapped(*args: Any, **options: Any) -> object:
        return wrapper(original, *args, **options)

    return wrapped


class DirEntry:
    """Takes the place of an `os.DirEntry` that is no link. Knowing its type saves a system call."""

    __slots__ = ("_status", "_type", "name", "path")

    def __init__(self, name: Any, path: Any, type: int, status: Callable[[], Any]) -> None:
        self.name, self.path, self._type, self._status = name, path, type, status

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return stat.S_ISREG(self._type)

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return stat.S_ISDIR(self._type)

    def is_symlink(self) -> bool:
        return False

    is_junction = is_symlink

    def stat(self, *, follow_symlinks: bool = True) -> Any:
        return self._status()

    def inode(self) -> Any:
        return self._status().st_ino


class Entries:
    """Takes the place of what `os.scandir` returns."""

    def __init__(self, entries: Iterator[object]) -> None:
        self._entries = entries

    def __iter__(self) -> Iterator[object]:
        return self._entries

    def __next__(self) -> object:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def close(self, *_: object) -> None:
        self._entries = iter(())

    __exit__ = close
