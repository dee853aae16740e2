"""Replaces functions of the `os` module, so that libraries and snapshots notice no difference."""

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, Self


def wrap(name: str, wrapper: Callable[..., object]) -> None:
    """Have a function call `wrapper`, with the original function before its own arguments."""
    original = getattr(os, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **options: Any) -> object:
        return wrapper(original, *args, **options)

    wrapped.__module__ = "os"  # so that a snapshot saves it by name
    for functions in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
        if original in functions:
            functions.add(wrapped)
    setattr(os, name, wrapped)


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
