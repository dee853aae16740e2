"""Uses Landlock to hold a guest to its working folder, and to reading libraries."""

import os
import stat
import struct
from contextlib import suppress

from sandbox._guest.confinement import libc
from sandbox._wire.folders import landlock_version

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_PATH_BENEATH = 1
_WRITE_FILE, _READ_FILE, _READ_FOLDER, _REMOVE_FOLDER, _REMOVE_FILE = (1 << n for n in range(1, 6))
_MAKE_FOLDER, _MAKE_FILE, _MOVE_BETWEEN_FOLDERS, _TRUNCATE = (1 << n for n in (7, 8, 13, 14))
_READ = _READ_FILE | _READ_FOLDER
# This leaves out running a program, and making a link, a device, a pipe or a socket.
_READ_AND_WRITE = (
    *(_READ, _WRITE_FILE, _TRUNCATE, _MOVE_BETWEEN_FOLDERS),
    *(_MAKE_FILE, _MAKE_FOLDER, _REMOVE_FILE, _REMOVE_FOLDER),
)
_RIGHTS_IN_VERSION = {1: 13, 2: 14}
_RIGHTS_SINCE = 15


def restrict(readable: list[str], writable: list[str], mounted: list[bytes]) -> None:
    """Deny this process every use of a file that is not in one of these folders.

    `mounted` has files and folders, whose files can be read and whose names cannot be listed.
    """
    known = (1 << _RIGHTS_IN_VERSION.get(landlock_version(), _RIGHTS_SINCE)) - 1
    handled = struct.pack("Q", known)
    ruleset = libc.call("syscall", _CREATE_RULESET, handled, len(handled), 0)
    rules = dict.fromkeys(readable, _READ) | dict.fromkeys(writable, sum(_READ_AND_WRITE) & known)
    if readable:
        rules["/proc/self/maps"] = _READ_FILE  # scikit-learn finds the loaded libraries here
    for path, rights in rules.items():
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            opened = os.open(path, os.O_PATH | (os.O_DIRECTORY if rights & _READ_FOLDER else 0))
            _allow(ruleset, opened, rights)
    for each in mounted:
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            opened = os.open(each, os.O_PATH | os.O_NOFOLLOW)
            if _is_as_listed(each, opened):
                _allow(ruleset, opened, _READ_FILE)
            else:
                os.close(opened)
    libc.call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _is_as_listed(path: bytes, opened: int) -> bool:
    """A file may have become a folder that holds what is excluded, or a folder a link out."""
    real = os.readlink(b"/proc/self/fd/%d" % opened)  # noqa: PTH115
    return path == real + b"/" or (path == real and stat.S_ISREG(os.fstat(opened).st_mode))


def _allow(ruleset: int, opened: int, rights: int) -> None:
    libc.call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, opened), 0)
    os.close(opened)
