"""The one temporary folder that holds all of a host's working folders, and goes when it does."""

import atexit
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from sandbox._host import janitor
from sandbox._host.per_process import PerProcess

_SECONDS_TO_CLEAN_UP = 5


class FolderRoot:
    def __init__(self) -> None:
        self._host = os.getpid()
        made = Path(tempfile.mkdtemp()).resolve()
        self._path = made.with_name(janitor.PREFIX + os.urandom(8).hex())
        with ExitStack() as held:
            held.callback(os.close, janitor.lock(made))
            # It gets its name only once it is locked, or another host's janitor could remove it.
            made.rename(self._path)
            reading, writing = os.pipe()
            held.callback(os.close, writing)
            with os.fdopen(reading) as until_the_host_ends:
                self._janitor = subprocess.Popen(
                    [sys.executable, "-I", "-S", janitor.__file__, self._path],
                    env={},
                    cwd="/",
                    stdin=until_the_host_ends,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,  # a signal to the host's process group must spare it
                )
            self._held = held.pop_all()
        atexit.register(self._remove)

    def path(self) -> Path:
        self._path.mkdir(0o700, exist_ok=True)  # something may have cleaned the temporary folder
        if self._path.lstat().st_uid != os.geteuid():
            raise PermissionError(f"another user has taken the folder {self._path}")
        return self._path

    def disown(self) -> None:
        self._held.close()

    def _remove(self) -> None:
        if os.getpid() == self._host:
            self._held.close()
            with suppress(subprocess.TimeoutExpired):
                self._janitor.wait(_SECONDS_TO_CLEAN_UP)


folder_root = PerProcess(FolderRoot, disown=FolderRoot.disown)
