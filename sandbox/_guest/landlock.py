"""Uses Landlock to allow reading Python's and the system's libraries, and no other file."""

import os
import site
import struct
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from sandbox._guest import libc

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = 1
_PATH_BENEATH = 1
_EVERY_ACCESS = (1 << 13) - 1
_READ_FILE_AND_DIRECTORY = 1 << 2 | 1 << 3
_SYSTEM_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64")


def available() -> bool:
    try:
        return libc.call("syscall", _CREATE_RULESET, 0, 0, _ASK_VERSION) > 0
    except OSError:
        return False


def restrict_to_libraries(packages: list[str]) -> None:
    """Limit this process, and every process that it forks, to reading libraries and `packages`."""
    handled = struct.pack("Q", _EVERY_ACCESS)
    ruleset = libc.call("syscall", _CREATE_RULESET, handled, len(handled), 0)
    for folder in set(_libraries(packages)):
        if Path(folder).is_dir():
            opened = os.open(folder, os.O_PATH)
            rule = struct.pack("=Qi", _READ_FILE_AND_DIRECTORY, opened)
            libc.call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
            os.close(opened)
    libc.call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _libraries(packages: list[str]) -> Iterator[str]:
    yield from _SYSTEM_LIBRARIES
    yield sysconfig.get_path("stdlib")
    yield from site.getsitepackages()
    # An allowed package may live elsewhere, such as in an editable install.
    for name in packages:
        yield from getattr(sys.modules[name.partition(".")[0]], "__path__", ())
