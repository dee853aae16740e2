"""Removes working folders. Run by path, it waits for its host to end and then removes all of them.

It imports only the standard library, so that its process stays small.
"""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path

PREFIX = "sandbox-folders-"
_ATTEMPTS = 20
_SECONDS_BETWEEN_ATTEMPTS = 0.05


def remove(folder: Path) -> None:
    """Remove a folder and all that is in it. A guest that is still dying may add a last file."""
    for _ in range(_ATTEMPTS):
        with suppress(OSError):
            _empty(folder)
            folder.rmdir()
        if not os.path.lexists(folder):
            return
        time.sleep(_SECONDS_BETWEEN_ATTEMPTS)


def _empty(top: Path) -> None:
    # A snippet can nest folders deeper than `shutil.rmtree` or a path can reach. So each folder is
    # moved to the top before it is emptied.
    waiting = [top]
    top.chmod(0o700)
    while waiting:
        folder = waiting.pop()
        with os.scandir(folder) as scan:
            entries = list(scan)
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                if not entry.stat(follow_symlinks=False).st_mode & 0o200:  # in a read-only mount
                    Path(entry).chmod(0o700)
                waiting.append(Path(entry).rename(top / os.urandom(8).hex()))
            else:
                Path(entry).unlink()
        if folder != top:
            folder.rmdir()


def lock(folder: Path) -> int:
    """Mark a host's folder as in use, for as long as the descriptor that this returns is open."""
    import fcntl  # Windows lacks it

    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _remove_abandoned(parent: Path) -> None:
    """Remove the folders of hosts that were killed together with their janitors."""
    for folder in parent.glob(f"{PREFIX}*"):
        with suppress(OSError):
            if folder.lstat().st_uid == os.geteuid():
                held = lock(folder)
                remove(folder)
                os.close(held)


if __name__ == "__main__":
    root = Path(sys.argv[1])
    _remove_abandoned(root.parent)
    sys.stdin.buffer.read()
    remove(root)
