"""Names the user's files for a sandbox, and writes those that a snippet has made."""

import os
from itertools import count
from pathlib import Path


def name_of(path: Path) -> str:
    return path.resolve().name if path.name in ("", "..") else path.name


def write_new(folder: Path, name: str, data: bytes, *, reuse: bool = False) -> Path:
    """A snippet chose the name, so this replaces no file, and follows no link out of the folder.

    If the name is taken, the file gets a number. With `reuse`, a file that already has the same
    bytes is returned in place of a new one.
    """
    wanted = folder / name
    if not wanted.parent.resolve().is_relative_to(folder.resolve()):
        raise OSError(0, "a link would lead out of the folder")
    wanted.parent.mkdir(parents=True, exist_ok=True)
    numbered = (wanted.with_stem(f"{wanted.stem}-{number}") for number in count(2))
    path = wanted
    while os.path.lexists(path):
        if reuse and _holds(path, data):
            return path
        path = next(numbered)
    with path.open("xb") as file:
        file.write(data)
    return path


def _holds(path: Path, data: bytes) -> bool:
    is_regular = path.is_file() and not path.is_symlink()
    return is_regular and path.stat().st_size == len(data) and path.read_bytes() == data
