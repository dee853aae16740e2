"""Makes up for the early versions of Landlock, without letting a guest do more."""

import errno
import os
from collections.abc import Callable
from typing import Any

from sandbox._guest.confinement.os_functions import wrap
from sandbox._wire.folders import landlock_version

CHECKS_MOVES, CHECKS_TRUNCATION = 2, 3
"""The versions of Landlock, in Linux 5.19 and 6.2, from which a guest can be allowed these."""
CANNOT_MOVE = (
    "Before Linux 5.19, the kernel's Landlock lets no sandbox rename a file into another folder. "
    "Copy it and remove the original"
)


def adapt_python() -> None:
    version = landlock_version()
    if version < CHECKS_MOVES:
        wrap("rename", _explaining_moves)
        wrap("replace", _explaining_moves)
    if version < CHECKS_TRUNCATION:
        wrap("truncate", _truncate_through_a_descriptor)


def _explaining_moves(rename: Callable[..., None], /, *args: Any, **options: Any) -> None:
    """A copy would be no rename: a file that is open would go on writing to the old one."""
    try:
        rename(*args, **options)
    except OSError as error:
        if error.errno == errno.EXDEV:
            error.strerror = f"{CANNOT_MOVE}, as shutil.move does"
        raise


def _truncate_through_a_descriptor(
    truncate: Callable[..., None], /, path: Any, length: int
) -> None:
    """Every version checks the path of a file that is opened for writing."""
    if isinstance(path, int):
        return truncate(path, length)
    descriptor = os.open(path, os.O_WRONLY)
    try:
        return truncate(descriptor, length)
    finally:
        os.close(descriptor)
