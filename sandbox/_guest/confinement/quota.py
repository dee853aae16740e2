"""Counts what a guest with a working folder uses: bytes and files on the disk, and threads."""

import errno
import math
import os
import stat
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sandbox._guest.confinement.seccomp import FLAGS_ARGUMENT
from sandbox._wire import bounds
from sandbox._wire.folders import BLOCK, TEMPORARY, WORK, max_files, opened_folder, walk

_IOVEC_SIZE = 16
_MAX_IOVECS = 1024
_MOST_WASTED = 2 * BLOCK
"""One byte in a sparse file takes a block, and two bytes can take two."""


class Consumption(NamedTuple):
    size: float = 0
    files: float = 0
    threads: float = 0


class SystemCall(NamedTuple):
    """A system call that waits for the supervisor."""

    name: str
    thread: int
    args: Sequence[int]


class Quota:
    """Decides whether a guest's calls fit within its limits.

    Measuring is slow, so it keeps an estimate, to which each call adds the most that it could use.
    Only when the estimate reaches a limit does the guest have to be stopped and measured.
    """

    def __init__(self, guest: int, folder: int, disk: int) -> None:
        self._guest, self._folder = guest, folder
        self._limit = Consumption(disk or math.inf, max_files(disk), bounds.THREADS)
        self._size: float = 0
        self._files: float = 0
        self._threads: float = 0
        self.has_mappings = False
        """Whether a file in the folder was mapped into memory when it was last measured."""
        self._is_exact = False

    @property
    def is_exceeded(self) -> bool:
        return self._size > self._limit.size

    def take_for_write(self, count: int) -> bool:
        """Count a write that surely fits, or return `False` to leave it to `decide`.

        Nearly every call is such a write, and the guest stands still while it is counted.
        """
        size = self._size + count + _MOST_WASTED
        if size > self._limit.size:
            return False
        self._size, self._is_exact = size, False
        return True

    def decide(self, call: SystemCall) -> int | None:
        """Return 0 to let a call go ahead, an error number to refuse it, or `None` to measure."""
        if _moves_a_read_only_mount(call):
            return errno.EACCES
        cost = _most_used_by(call)
        if error := self._refusal(cost):
            if not self._is_exact:
                return None
            # The guest runs on during this second look, and can falsify it. So the estimate gets
            # the whole cost, and a guest that is found past the limit gets no second look.
            if not self._is_past_limit() and not self._refusal(_likely_used_by(call)):
                error = 0
        self._is_exact = False
        if not error:
            self._size += cost.size
            self._files += cost.files
            self._threads += cost.threads
        return error

    def measure(self, *, for_a_call: bool) -> None:
        """Replace the estimate with what is in use. Every thread of the guest must be stopped."""
        process = Path(f"/proc/{self._guest}")
        sizes, is_complete = self._sizes(process)
        size, files = sum(sizes.values()), len(sizes)
        self._threads = len(list((process / "task").iterdir()))
        if is_complete:
            self._size, self._files = size, files
        else:
            self._size, self._files = max(size, self._size), max(files, self._files)
        self._is_exact = for_a_call  # otherwise the guest may free something before its next call

    def _sizes(self, process: Path) -> tuple[dict[int, int], bool]:
        """Return the size of each inode that the guest keeps, and whether all were found."""
        sizes, is_complete = {}, True
        for part in (WORK, TEMPORARY):
            with opened_folder(part, self._folder) as folder:
                for _, status in walk(folder, lambda _, status: _is_read_only_mount(status)):
                    if status is None:
                        is_complete = False
                    else:
                        sizes[status.st_ino] = _size_of(status)
        # A file that has been removed takes its space for as long as it is open or mapped.
        descriptors = list((process / "fd").iterdir())
        for status in map(os.stat, descriptors):
            if stat.S_ISREG(status.st_mode) and not status.st_nlink:
                sizes[status.st_ino] = status.st_size
        path = os.fsencode(Path(f"/proc/self/fd/{self._folder}").readlink())
        mappings = [line for line in (process / "maps").read_bytes().split(b"\n") if path in line]
        self.has_mappings = bool(mappings) or not descriptors
        for line in mappings:
            if line.endswith(b"(deleted)") and int(line.split()[4]) not in sizes:
                is_complete = False
        # The list of descriptors is empty once the main thread has exited.
        return sizes, is_complete and bool(descriptors)

    def _is_past_limit(self) -> bool:
        return self.is_exceeded or self._files > self._limit.files

    def _refusal(self, cost: Consumption) -> int:
        limit = self._limit
        if cost.threads and self._threads + cost.threads > limit.threads:
            return errno.EAGAIN
        if cost.size and self._size + cost.size > limit.size:
            return errno.ENOSPC
        if cost.files and self._files + cost.files > limit.files:
            return errno.ENOSPC
        return 0


def _is_read_only_mount(status: os.stat_result) -> bool:
    """A guest can neither make a folder that it may not write to, nor change a folder's mode."""
    return stat.S_ISDIR(status.st_mode) and not status.st_mode & stat.S_IWUSR


def _moves_a_read_only_mount(call: SystemCall) -> bool:
    """Its mode keeps all that is in it from changing, but not its own name."""
    with suppress(OSError, ValueError, OverflowError):
        if call.name in ("rename", "renameat"):
            return _is_read_only_mount(_named_by(call, Path(f"/proc/{call.thread}")).lstat())
    return False


def _size_of(status: os.stat_result) -> int:
    # A folder keeps the room that its names once took. Its first block is counted as one file.
    return max(status.st_size - BLOCK, 0) if stat.S_ISDIR(status.st_mode) else status.st_size


def _most_used_by(call: SystemCall) -> Consumption:
    match call.name:
        case "write" | "pwrite64":
            return Consumption(size=call.args[2] + _MOST_WASTED)
        case "rename" | "renameat":
            return Consumption(size=BLOCK)
        case "ftruncate" | "truncate":
            return Consumption(size=call.args[1])
        case "writev":  # its lengths are in the guest's memory, where they can still change
            return Consumption(size=2**63)
        case "clone":
            return Consumption(threads=1)
        case "mmap" | "unlink" | "unlinkat":
            return Consumption()
        case "open" | "openat":
            return Consumption(files=bool(call.args[FLAGS_ARGUMENT[call.name]] & os.O_CREAT))
    return Consumption(files=1)


def _likely_used_by(call: SystemCall) -> Consumption:
    """Return what a call uses if no other thread interferes. Overwriting a file uses nothing."""
    process = Path(f"/proc/{call.thread}")
    with suppress(OSError, ValueError, OverflowError):
        if call.name in ("open", "openat", "mkdir", "mkdirat"):
            return Consumption(files=not _named_by(call, process).exists())
        if call.name in ("rename", "renameat"):
            return Consumption()
        if call.name == "truncate":
            return Consumption(size=max(call.args[1] - _named_by(call, process).stat().st_size, 0))
        if call.name != "clone":
            status = (process / f"fd/{call.args[0]}").stat()
            is_file = stat.S_ISREG(status.st_mode)
            return Consumption(
                size=is_file and max(_end_of(call, process, status) - status.st_size, 0)
            )
    return _most_used_by(call)


def _named_by(call: SystemCall, process: Path) -> Path:
    folder, address = "cwd", call.args[0]
    if call.name.endswith("at"):
        address = call.args[1]
        if (descriptor := call.args[0] & 0xFFFFFFFF) < 2**31:
            folder = f"fd/{descriptor}"
    return process / folder / os.fsdecode(_read(process, address, 4096).partition(b"\0")[0])


def _end_of(call: SystemCall, process: Path, status: os.stat_result) -> int:
    """Return the offset in its file at which a call stops writing."""
    descriptor, pointer, count, offset, *_ = call.args
    if call.name == "ftruncate":
        return call.args[1]
    if call.name == "writev":
        vectors = _read(process, pointer, min(count, _MAX_IOVECS) * _IOVEC_SIZE)
        count = sum(memoryview(vectors).cast("Q")[1::2]) if len(vectors) % _IOVEC_SIZE == 0 else 0
    _, position, _, flags, *_ = (process / f"fdinfo/{descriptor}").read_text().split()
    if int(flags, 8) & os.O_APPEND:
        return status.st_size + count
    return (offset if call.name == "pwrite64" else int(position)) + count


def _read(process: Path, address: int, size: int) -> bytes:
    with (process / "mem").open("rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, address)
