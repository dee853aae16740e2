"""Reads modules of Python's standard library for guests, which cannot open files."""

import os
import sys
from pathlib import Path

from sandbox._host.base.concurrency import run_in_thread
from sandbox._wire.messages import ModuleFile, frame

_FOLDER = Path(os.__file__).parent
_LONGEST_NAME = 100
# This is more than the library has. It matters where a file system ignores case, because one file
# then has many names.
_MOST_MODULES = 2000
_NOT_FOUND = frame(ModuleFile())
_replies: dict[str, bytes] = {}
"""All guests share these, so a guest that does not read its reply holds no memory of its own."""


async def reply_for(name: str) -> bytes:
    """Return the frame that answers a guest's `FindModule`. Any `name` is safe."""
    if name not in _replies:
        if not _is_standard(name) or len(_replies) >= _MOST_MODULES:
            return _NOT_FOUND
        file = await run_in_thread(lambda: _read(name))
        if file is None:
            return _NOT_FOUND
        _replies.setdefault(name, frame(file))
    return _replies[name]


def _is_standard(name: str) -> bool:
    if len(name) > _LONGEST_NAME or not name.isascii():
        return False
    parts = name.split(".")
    return parts[0] in sys.stdlib_module_names and all(map(str.isidentifier, parts))


def _read(name: str) -> ModuleFile | None:
    stem = _FOLDER.joinpath(*name.split("."))
    for path in (stem / "__init__.py", stem.with_suffix(".py")):
        if (source := _contents(path)) is not None:
            cached = path.parent / "__pycache__" / f"{path.stem}.{sys.implementation.cache_tag}.pyc"
            return ModuleFile(str(path), source, _contents(cached) or b"", path.stat().st_mtime)
    return None


def _contents(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None
