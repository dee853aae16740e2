"""A session's working folder, and the host's copy of the files in it."""

import math
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import anyio

from sandbox._host.base.concurrency import run_in_thread
from sandbox._host.base.errors import SandboxError, SandboxUnavailable
from sandbox._host.base.memory import MemoryAccount, MemoryRefused
from sandbox._host.files.folder import Version, WorkingFolder, is_regular
from sandbox._host.files.given_files import FileTally, folders_of, read_files
from sandbox._host.values.result import Result, SnippetError
from sandbox._wire import bounds
from sandbox._wire.folders import max_files
from sandbox._wire.messages import is_shortage
from sandbox._wire.text import cut, sendable

_CACHES = {"__pycache__", ".cache", ".tmp"}
_BYTES_PER_FILE = 512
_PROBLEMS_SHOWN = 3


@dataclass(frozen=True)
class _Copy:
    data: bytes
    version: Version | None = None
    """The version on the disk that was last seen to have these bytes."""
    memory: MemoryAccount = field(default_factory=MemoryAccount)


@dataclass
class _Scan:
    unchanged: dict[str, Version] = field(default_factory=dict)
    changed: dict[str, Version] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    """Maps the name of each file that cannot be collected to the reason."""


class SessionFiles:
    def __init__(self, disk: int | None) -> None:
        self._disk = disk
        self._copies: dict[str, _Copy] = {}
        self._unwritten: dict[str, bytes] = {}
        self._left_out: set[str] = set()
        """The files that the last run could not collect. Each is reported only once."""
        self._folder: WorkingFolder | None = None
        self._removal: threading.Thread | None = None
        self._must_clear = False
        self._unreported: dict[str, bytes] = {}
        """The files that were collected when there was no result to add them to."""
        self.may_have_changed = False
        """Whether a run has begun since the files were last collected."""

    def get(self, name: str) -> bytes | None:
        return copy.data if (copy := self._copies.get(name)) else None

    def as_bytes(self) -> dict[str, bytes]:
        return {name: copy.data for name, copy in self._copies.items()}

    def add(self, files: Mapping[str, bytes]) -> None:
        """Take files for the next `prepare` to write. They replace whatever is in their way."""
        added = read_files(files, self._disk)
        in_the_way = {*added, *(folder for name in added for folder in folders_of(name))}
        kept = {
            name: copy
            for name, copy in self._copies.items()
            if name not in in_the_way and added.keys().isdisjoint(folders_of(name))
        }
        copies = kept | {name: _Copy(data) for name, data in added.items()}
        tally = FileTally(self._disk)
        for name, copy in copies.items():
            tally.add(name, len(copy.data))
        self._replace_copies(copies)
        self._unwritten = {n: data for n, data in self._unwritten.items() if n in kept} | added

    def start_over(self, files: dict[str, bytes] | None) -> None:
        """Have the next `prepare` empty the folder, and write these files or else the host's."""
        self._must_clear, self.may_have_changed = True, False
        self._unwritten = self.as_bytes() if files is None else files

    def write_later(self, names: Iterable[str]) -> None:
        self._unwritten |= {name: data for name in names if (data := self.get(name)) is not None}

    async def prepare(self) -> Path:
        """Make sure that the folder is on the disk with every file, and return its path."""
        with _as_sandbox_error():
            if not (self._folder and self._folder.is_usable):
                self._folder = await run_in_thread(WorkingFolder)
                self._unwritten = self._unwritten if self._must_clear else self.as_bytes()
            elif self._must_clear:
                await run_in_thread(self._folder.clear)
            folder, self._must_clear = self._folder, False
            while files := self._unwritten:
                await run_in_thread(partial(folder.write, files))
                if self._unwritten is files:
                    self._unwritten = {}
        return folder.path

    async def change_folder(
        self, written: Mapping[str, bytes], removed: Iterable[str], *, in_place: bool
    ) -> None:
        """Change the folder on the disk, and not the host's copy."""
        assert self._folder
        with _as_sandbox_error():
            await run_in_thread(partial(self._folder.write, written, removed, in_place=in_place))

    async def collect_for_later(self, memory: MemoryAccount) -> None:
        """Copy the files that have changed, for the next result to report."""
        self._unreported = (await self.collect(Result(), memory)).files

    async def collect(self, result: Result, memory: MemoryAccount) -> Result:
        """Copy the files that have changed, and add them to a run's result."""
        if self._unreported:
            current = {n: data for n, data in self._unreported.items() if self.get(n) is data}
            result = replace(result, files=current)
        if self._must_clear or not ((folder := self._folder) and folder.is_usable):
            self.may_have_changed = False
            return result
        try:
            scan = await run_in_thread(partial(self._scan, folder, self._copies))
            made = await self._copy_changes(folder, scan, memory)
        except (OSError, SandboxUnavailable) as error:
            return _with_problem(result, f"the working folder could not be read: {error}")
        problems = [
            f"{cut(sendable(name), 100)!r} ({reason})"
            for name, reason in scan.left_out.items()
            if name not in self._left_out
        ]
        self._left_out = set(scan.left_out)
        self.may_have_changed, self._unreported = False, {}
        earlier = {name: data for name, data in result.files.items() if name in self._copies}
        result = replace(result, files=earlier | made)
        if not problems:
            return result
        more = len(problems) - _PROBLEMS_SHOWN
        return _with_problem(
            result,
            "these files stay in the working folder, but were not collected or saved: "
            + ", ".join(problems[:_PROBLEMS_SHOWN])
            + (f", and {more:,} more" if more > 0 else ""),
        )

    def clear(self) -> None:
        """Forget the files, and start to remove the folder."""
        self._replace_copies({})
        folder, self._folder, self._unwritten, self._left_out = self._folder, None, {}, set()
        self._must_clear, self.may_have_changed, self._unreported = False, False, {}
        if folder:
            self._removal = folder.remove_soon()

    async def wait_until_removed(self) -> None:
        if self._removal:
            with anyio.CancelScope(shield=True), suppress(SandboxUnavailable):
                await run_in_thread(self._removal.join)

    def _scan(self, folder: WorkingFolder, copies: Mapping[str, _Copy]) -> _Scan:
        scan, room = _Scan(), self._disk or math.inf
        with closing(folder.entries()) as entries:
            for count, (name, status) in enumerate(entries):
                if count >= 2 * max_files(self._disk):  # only an unconfined guest gets this far
                    scan.left_out[name] = "it and others are past the limit on the number of files"
                    break
                if status is None:
                    scan.left_out[name] = (
                        f"it cannot be read, or is {bounds.FOLDER_DEPTH} folders deep"
                    )
                elif not is_regular(status) or (_is_cache(name) and name not in copies):
                    continue
                elif sendable(name) != name:
                    scan.left_out[name] = "its name is not UTF-8"
                elif status.st_size > room:
                    scan.left_out[name] = "it is past the disk limit"
                else:
                    room -= status.st_size
                    version = Version.of(status)
                    is_same = name in copies and _is_same(folder, name, copies[name], version)
                    (scan.unchanged if is_same else scan.changed)[name] = version
        return scan

    async def _copy_changes(
        self, folder: WorkingFolder, scan: _Scan, memory: MemoryAccount
    ) -> dict[str, bytes]:
        # A file that the host has added during the run replaces what is on the disk.
        kept = {name: copy for name, copy in self._copies.items() if name in self._unwritten}
        for name in scan.unchanged.keys() & self._copies.keys() - kept.keys():
            copy, version = self._copies[name], scan.unchanged[name]
            kept[name] = copy if copy.version == version else _Copy(copy.data, version, copy.memory)
        self._replace_copies(kept)
        if not scan.changed:
            return {}
        accounts = {name: MemoryAccount(memory) for name in sorted(scan.changed)}
        try:
            wanted = {}
            for name, account in accounts.items():
                try:
                    account.take(scan.changed[name].size + len(name) + _BYTES_PER_FILE)
                    wanted[name] = scan.changed[name].size
                except MemoryRefused as error:
                    scan.left_out[name] = str(error)
            made = await run_in_thread(partial(_read, folder, wanted, scan))
            self._copies = {
                name: _Copy(data, scan.changed[name], accounts.pop(name))
                for name, data in made.items()
                if name not in self._copies
            } | self._copies
            return made
        finally:
            for account in accounts.values():
                account.give_back()

    def _replace_copies(self, copies: dict[str, _Copy]) -> None:
        for name, old in self._copies.items():
            if name not in copies or copies[name].memory is not old.memory:
                old.memory.give_back()
        self._copies = copies


@contextmanager
def _as_sandbox_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = SandboxUnavailable if is_shortage(error) else SandboxError
        raise kind(f"cannot write the sandbox's working folder: {error}") from error


def _is_cache(name: str) -> bool:
    """Say whether a file is a library's own: Python's, DuckDB's, or the index of SQLite's log."""
    return name.endswith("-shm") or not _CACHES.isdisjoint(name.split("/")[:-1])


def _is_same(folder: WorkingFolder, name: str, copy: _Copy, version: Version) -> bool:
    if version.is_settled and version == copy.version:
        return True
    with suppress(OSError):
        return version.size == len(copy.data) and folder.holds(name, copy.data)
    return False


def _read(folder: WorkingFolder, sizes: Mapping[str, int], scan: _Scan) -> dict[str, bytes]:
    files = {}
    for name, size in sizes.items():
        try:
            files[name] = folder.read(name, size)
        except (FileNotFoundError, NotADirectoryError):  # it was removed or replaced meanwhile
            pass
        except (OSError, MemoryError) as error:
            scan.left_out[name] = getattr(error, "strerror", "the host is out of memory")
    return files


def _with_problem(result: Result, problem: str) -> Result:
    if error := result.error:
        return replace(result, error=replace(error, message=f"{error.message}\nAlso, {problem}"))
    return replace(result, value=None, error=SnippetError("runtime", problem))
