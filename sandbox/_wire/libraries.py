"""What the host and a guest both know about the files that the host reads for the guest."""

import os
from collections.abc import Iterable

from sandbox._wire.bounds import KB

STANDARD_LIBRARY = os.__file__.removesuffix("/os.py")
PIECE_SIZE = 256 * KB
"""A file comes in pieces, so a guest that never reads its reply holds little memory."""


def is_within(path: str, places: Iterable[str]) -> bool:
    """Say whether a path is one of these files and folders, or starts with one of the folders."""
    return f"{path}/".startswith(tuple(f"{place}/" for place in places))
