"""A working folder on the disk. Reading and writing it blocks, and is for a thread to do.

A guest may change the folder at any moment. So each name is opened one part at a time, following
no link, and what has been opened is checked before it is read.
"""

import atexit
import hashlib
import os
import stat
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Collection, Container, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from sandbox._host.base.per_process import PerProcess
from sandbox._host.files import janitor
from sandbox._host.files.mounts import Mounted
from sandbox._host.files.originals import parent_of
from sandbox._host.files.placing import Placed, build
from sandbox._wire.bounds import MB
from sandbox._wire.folders import (
    HOST_WROTE,
    OUT_OF_THREADS,
    READ_ONLY_FOLDER,
    READABLE,
    TEMPORARY,
    TOUCHED,
    WORK,
    Readable,
    opened_folder,
    walk,
)

_SECONDS_TO_CLEAN_UP = 5
# File times are coarse, so a file that is this young could change again and keep its times.
_NANOSECONDS_TO_SETTLE = 50_000_000
_NANOSECONDS_PER_SECOND = 10**9


class FolderRoot:
    """The temporary folder that holds a host's working folders, and goes when the host does."""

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


class Version(NamedTuple):
    size: int
    inode: int
    changed_at: int
    is_settled: bool
    """Whether any later change to the file is sure to give it another version."""

    @classmethod
    def of(cls, status: os.stat_result) -> "Version":
        changed_at = status.st_ctime_ns
        has_whole_seconds = changed_at % _NANOSECONDS_PER_SECOND == 0
        wait = 2 * _NANOSECONDS_PER_SECOND if has_whole_seconds else _NANOSECONDS_TO_SETTLE
        return cls(status.st_size, status.st_ino, changed_at, time.time_ns() > changed_at + wait)


class WorkingFolder:
    def __init__(self) -> None:
        self.path = folder_root.get().path() / os.urandom(8).hex()
        self._host, self._work = os.getpid(), self.path / WORK
        self.path.mkdir(0o700)
        self._finalizer = weakref.finalize(self, _remove_soon, self.path, self._host)
        self._finalizer.atexit = False
        for part in (WORK, TEMPORARY):
            (self.path / part).mkdir()
        (self.path / TOUCHED).write_bytes(bytes(HOST_WROTE + 1))
        self._readable: dict[str, Readable] = {}
        self._write_readable()
        # A thread keeps running after the task that waited for it has been cancelled.
        self._one_at_a_time = threading.Lock()

    @property
    def is_usable(self) -> bool:
        """Whether it is still there, and is not the folder of a host that this one forked from."""
        return os.getpid() == self._host and self._work.is_dir()

    def clear(self) -> None:
        """Remove all that is in the folder. A guest that was started before cannot use it."""
        with self._one_at_a_time:
            for part in (WORK, TEMPORARY):
                with suppress(FileNotFoundError):
                    janitor.remove((self.path / part).rename(self._aside()))
                (self.path / part).mkdir()

    def take_touched(self) -> bool:
        """Say whether the supervisor has let a call through that could have changed a file."""
        try:
            with (self.path / TOUCHED).open("r+b", buffering=0) as marks:
                is_touched = marks.read(2) != bytes(2)
                os.pwrite(marks.fileno(), b"\0", 0)
        except OSError:
            return True
        return is_touched

    def _ask_to_measure(self) -> None:
        with (self.path / TOUCHED).open("r+b", buffering=0) as marks:
            os.pwrite(marks.fileno(), b"\1", HOST_WROTE)

    def take_out_of_threads(self) -> bool:
        """Say whether the supervisor has killed the guest, because no thread could be started."""
        try:
            (self.path / OUT_OF_THREADS).unlink()
        except OSError:
            return False
        return True

    def place(
        self,
        name: str,
        given: Mounted,
        touched: Container[str],
        held: Collection[str],
        *,
        may_link: bool,
    ) -> Placed:
        """Put a mount in the folder, in place of whatever has its name."""
        mount, made = given.mount, self._aside()
        with self._one_at_a_time:
            try:
                placed, readable = build(given, made, touched, held, may_link=may_link)
            except OSError:
                janitor.remove(made)
                raise
            with opened_folder(str(made)) as top, parent_of(self._work, name) as (work, _):
                if name in self._readable:  # only a folder that can be written to can be moved
                    with suppress(FileNotFoundError):
                        os.chmod(name, 0o755, dir_fd=work)
                self._remove(name, work)
                os.rename(made, name, dst_dir_fd=work)
                os.fchmod(top, 0o755 if mount.writable else READ_ONLY_FOLDER)
            self._readable[name] = readable
            self._write_readable()
            self._ask_to_measure()
        return placed

    def write(
        self, files: Mapping[str, bytes], removed: Iterable[str] = (), *, in_place: bool = False
    ) -> dict[str, Version]:
        """Put files in the folder, in place of whatever has their names, and remove some others.

        With `in_place`, a file that exists gets the new bytes, so a guest can keep using it. It
        returns the versions of the files that it has made.
        """
        made = {}
        with self._one_at_a_time:
            try:
                for name in removed:
                    with suppress(OSError), parent_of(self._work, name) as (parent, last):
                        os.unlink(last, dir_fd=parent)
                for name, data in files.items():
                    if not (in_place and self._overwrite(name, data)):
                        made[name] = self._write(name, data)
            finally:
                self._ask_to_measure()
        return made

    def entries(self, skipped: Container[str]) -> Generator[tuple[str, os.stat_result | None]]:
        with self._one_at_a_time, opened_folder(str(self._work)) as work:
            yield from walk(work, lambda name, _: name in skipped)

    def read(self, name: str, size: int) -> bytes:
        """Return at most `size` bytes of a regular file."""
        with self._opened(name) as file, os.fdopen(file, "rb", closefd=False) as reader:
            return reader.read(size)

    def holds(self, name: str, data: bytes) -> bool:
        """Say whether a file of the right size has these bytes, without reading it all at once."""
        with self._opened(name) as file:
            return all(os.read(file, MB) == data[at : at + MB] for at in range(0, len(data), MB))

    def digest(self, name: str) -> bytes:
        with self._opened(name) as file, os.fdopen(file, "rb", closefd=False) as reader:
            return hashlib.file_digest(reader, "sha256").digest()

    def remove_soon(self) -> threading.Thread | None:
        """Start to remove the folder, and return the thread that is doing so."""
        return self._finalizer()

    def _write_readable(self) -> None:
        (self.path / READABLE).write_bytes(msgspec.msgpack.encode([*self._readable.values()]))

    def _aside(self) -> Path:
        """Make a name that no guest can reach."""
        return self.path / os.urandom(8).hex()

    def _remove(self, name: str, parent: int) -> None:
        with suppress(FileNotFoundError):
            os.rename(name, aside := self._aside(), src_dir_fd=parent)
            if stat.S_ISDIR(aside.lstat().st_mode):
                janitor.remove(aside)
            else:
                aside.unlink()

    def _write(self, name: str, data: bytes) -> Version:
        with parent_of(self._work, name, make=True) as (parent, last):
            self._remove(last, parent)
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            with os.fdopen(os.open(last, flags, 0o644, dir_fd=parent), "wb") as file:
                file.write(data)
                file.flush()
                return Version.of(os.fstat(file.fileno()))

    def _overwrite(self, name: str, data: bytes) -> bool:
        with suppress(OSError), self._opened(name, os.O_WRONLY) as file:
            os.ftruncate(file, 0)
            with os.fdopen(file, "wb", closefd=False) as writer:
                writer.write(data)
            return True
        return False

    @contextmanager
    def _opened(self, name: str, mode: int = os.O_RDONLY) -> Iterator[int]:
        with parent_of(self._work, name) as (parent, last):
            # Without O_NONBLOCK, a pipe that had just taken the file's place would never open.
            file = os.open(last, mode | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
        try:
            if not is_regular(os.fstat(file)):
                raise FileNotFoundError(name)
            yield file
        finally:
            os.close(file)


def is_regular(status: os.stat_result) -> bool:
    """Say whether this is a regular file, and not a second name for one that may be outside."""
    return stat.S_ISREG(status.st_mode) and status.st_nlink == 1


def _remove_soon(path: Path, host: int) -> threading.Thread | None:
    if os.getpid() != host:  # a forked child leaves its parent's folder alone
        return None
    with suppress(OSError):
        path = path.rename(path.with_name(f"removed-{path.name}"))
    thread = threading.Thread(target=janitor.remove, args=[path], daemon=True)
    try:
        thread.start()
    except RuntimeError:
        janitor.remove(path)
        return None
    return thread
