"""Reads the files of libraries for guests, which cannot open them."""

import os
import re
import stat
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from sandbox._host.base.concurrency import run_in_thread
from sandbox._wire.forking import is_shortage
from sandbox._wire.libraries import PIECE_SIZE, STANDARD_LIBRARY, is_within
from sandbox._wire.messages import FilePiece, ReadFile, frame

_LONGEST_PATH = 1000
_MODULE = re.compile(r"(\w+/)*(\w+\.py|__pycache__/\w+\.[\w-]+\.pyc)", re.ASCII)
# This is more than the library has. It bounds the replies for the names that a guest makes up.
_MOST_REPLIES = 5000
_NOT_FOUND = frame(FilePiece())
_standard_replies: dict[tuple[str, int], bytes] = {}
"""Most guests import the same few standard modules, so each is read only once."""


async def reply_for(request: ReadFile, libraries: Sequence[str] = ()) -> bytes:
    """Return the frame that answers a guest. Any request is safe.

    Every guest may read the standard library's modules, and this one what is in `libraries` too.
    """
    key = path, piece = request.path, request.piece
    if len(path) > _LONGEST_PATH:
        return _NOT_FOUND
    if reply := _standard_replies.get(key):
        return reply
    if _is_standard_module(path):
        reply = frame(await run_in_thread(partial(_read, Path(path), piece)))
        if len(_standard_replies) >= _MOST_REPLIES:
            _standard_replies.clear()
        return _standard_replies.setdefault(key, reply)
    if not is_within(path, libraries) or "\0" in path:
        return _NOT_FOUND
    return frame(await run_in_thread(partial(_read_within, libraries, path, piece)))


def _is_standard_module(path: str) -> bool:
    """The library's folder also holds `site-packages`, and whatever else was put there."""
    inside = path.removeprefix(f"{STANDARD_LIBRARY}/")
    top = re.split(r"[./]", inside.removeprefix("__pycache__/"))[0]
    return inside != path and top in sys.stdlib_module_names and bool(_MODULE.fullmatch(inside))


def _read_within(libraries: Sequence[str], path: str, piece: int) -> FilePiece:
    """Read a file unless a link or `..` leads out of the libraries."""
    real = os.path.realpath(path)
    likeliest_first = sorted(libraries, key=lambda each: not is_within(path, [each]))
    if any(is_within(real, [os.path.realpath(each)]) for each in likeliest_first):
        return _read(Path(real), piece)
    return FilePiece()


def _read(path: Path, piece: int) -> FilePiece:
    try:
        status, start = path.stat(), piece * PIECE_SIZE
        if stat.S_ISDIR(status.st_mode):
            names = b"/".join(sorted(os.fsencode(each.name) for each in path.iterdir()))
            return FilePiece("folder", len(names), status.st_mtime, names[start:][:PIECE_SIZE])
        if not stat.S_ISREG(status.st_mode):
            return FilePiece()
        with path.open("rb", buffering=0) as file:
            data = os.pread(file.fileno(), PIECE_SIZE, min(start, status.st_size))
        return FilePiece("file", status.st_size, status.st_mtime, data)
    except OSError as error:
        if is_shortage(error):  # the file may well be there
            raise
        return FilePiece()
