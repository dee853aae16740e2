"""A session's working folder, and the host's copy of the files in it.

Of a mount, the host copies only the files that a snippet has changed.
"""

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import anyio
import anyio.lowlevel

from sandbox._host.base.concurrency import run_in_thread
from sandbox._host.base.errors import SandboxError, SandboxUnavailable
from sandbox._host.base.memory import MemoryAccount, MemoryRefused
from sandbox._host.files.changes import Changes
from sandbox._host.files.folder import WorkingFolder
from sandbox._host.files.given_files import FileTally, read_files
from sandbox._host.files.mounts import Mounted
from sandbox._host.files.scanning import Copy, Scan
from sandbox._host.files.session_mounts import SessionMount
from sandbox._wire.folders import folders_of
from sandbox._wire.forking import is_shortage
from sandbox._wire.pacing import wait_for_thread
from sandbox._wire.text import cut, sendable

_BYTES_PER_FILE = 512
_FILES_AT_ONCE = 2000
_PROBLEMS_SHOWN = 3


class Collected(NamedTuple):
    """How the files have changed since that was last reported."""

    files: dict[str, bytes]
    removed: list[str]
    problem: str | None = None


class SessionFiles:
    def __init__(self, disk: int | None, *, is_confined: bool) -> None:
        self._disk, self._is_confined = disk, is_confined
        self._copies: dict[str, Copy] = {}
        self._as_bytes: dict[str, bytes] | None = None
        self._mounts: dict[str, SessionMount] = {}
        self._unwritten: dict[str, bytes] = {}
        self._left_out: set[str] = set()
        """The files that the last run could not collect. Each is reported only once."""
        self._rewritten: set[str] = set()
        self._folder: WorkingFolder | None = None
        self._removal: threading.Thread | None = None
        self._must_clear = self._must_scan = False
        self._unreported: dict[str, bytes | None] = {}
        """What was collected when there was no result to add it to. `None` is for a removal."""
        self.may_have_changed = False
        """Whether a run has begun since the files were last collected."""
        self.grants = 0
        """Counts the changes to what a guest may read, each of which takes a new guest."""

    def get(self, name: str) -> bytes | None:
        return copy.data if (copy := self._copies.get(name)) else None

    def as_bytes(self) -> Mapping[str, bytes]:
        if self._as_bytes is None:
            self._as_bytes = {name: copy.data for name, copy in self._copies.items()}
        return self._as_bytes

    @property
    def mounts(self) -> dict[str, Mounted]:
        return {name: mount.state for name, mount in self._mounts.items()}

    @property
    def removed_from_mounts(self) -> set[str]:
        mounts = self._mounts.items()
        touched = {
            f"{n}/{path}" for n, each in mounts for path, was in each.originals.items() if was
        }
        return touched - self._copies.keys()

    def add(self, files: Mapping[str, bytes], mounts: Mapping[str, Mounted]) -> None:
        """Take files and mounts for the next `prepare`. They replace whatever is in their way."""
        added = read_files(files, self._disk)
        new = {name: SessionMount(name, m) for name, m in mounts.items() if self._is_new(name, m)}
        every = self._mounts | new
        for name in added if every else ():
            top, _, path = name.partition("/")
            if top in every and not (top in new and path in new[top].originals):
                raise ValueError(f"files: {name!r} is inside the mount {top!r}, or has its name")
        taken = {*added, *new}
        in_the_way = taken.union(*map(folders_of, added))
        kept = {
            name: copy
            for name, copy in self._copies.items()
            if name not in in_the_way and taken.isdisjoint(folders_of(name))
        }
        copies = kept | {name: Copy(data) for name, data in added.items()}
        if kept or every:  # otherwise they have all been counted together
            tally = FileTally(self._disk)
            for name, mount in every.items():
                tally.add_mount(name, mount.state)
            for name in (name for name in copies if name.partition("/")[0] not in every):
                tally.add(name, len(copies[name].data))
        self._mounts = every
        self._replace_copies(copies)
        self._unwritten = {n: data for n, data in self._unwritten.items() if n in kept} | added

    def _is_new(self, name: str, given: Mounted) -> bool:
        if not (held := self._mounts.get(name)):
            return True
        if given.record:  # it comes from another session, with the files that belong to it
            return True
        if held.mount != given.mount and held.originals:
            raise ValueError(f"files: the mount {name!r} has changes, so give this another name")
        return held.mount != given.mount

    def start_over(self, files: Mapping[str, bytes] | None) -> None:
        """Have the next `prepare` empty the folder, and write these files or else the host's."""
        self._must_clear, self._must_scan, self.may_have_changed = True, True, False
        self._unwritten = dict(self.as_bytes() if files is None else files)

    def write_later(self, names: Iterable[str]) -> None:
        self._unwritten |= {name: data for name in names if (data := self.get(name)) is not None}

    async def prepare(self) -> Path:
        """Make sure that the folder is on the disk with every file, and return its path."""
        with _as_sandbox_error():
            is_usable = self._folder and self._folder.is_usable
            for mount in self._mounts.values() if self._must_clear or not is_usable else ():
                mount.placed = None
            if not (self._folder and is_usable):
                self._folder = await run_in_thread(WorkingFolder)
                self._unwritten = self._unwritten if self._must_clear else dict(self.as_bytes())
            elif self._must_clear:
                await run_in_thread(self._folder.clear)
            folder, self._must_clear = self._folder, False
            while new := next((each for each in self._mounts.values() if not each.placed), None):
                self.grants += 1
                held = {path for path in new.originals if f"{new.name}/{path}" in self._unwritten}
                place = partial(folder.place, new.name, new.state, new.originals, held)
                with _as_sandbox_error(f"mount {new.mount.path}"):
                    new.placed = await run_in_thread(partial(place, may_link=self._is_confined))
            while files := self._unwritten:
                for name, version in (await run_in_thread(partial(folder.write, files))).items():
                    if (copy := self._copies.get(name)) and copy.data is files[name]:
                        self._copies[name] = Copy(copy.data, version, copy.memory)
                if self._unwritten is files:
                    self._unwritten = {}
        return folder.path

    def take_rewritten(self) -> dict[str, bytes]:
        names, self._rewritten = self._rewritten, set()
        return {name: self._copies[name].data for name in names}

    def take_out_of_threads(self) -> bool:
        return bool(self._folder and self._folder.take_out_of_threads())

    async def change_folder(
        self, written: Mapping[str, bytes], removed: Iterable[str], *, in_place: bool
    ) -> None:
        """Change the folder on the disk, and not the host's copy."""
        assert self._folder
        self._must_scan = True
        with _as_sandbox_error():
            await run_in_thread(partial(self._folder.write, written, removed, in_place=in_place))

    async def collect_for_later(self, memory: MemoryAccount) -> None:
        """Copy the files that have changed, for the next result to report."""
        files, removed, _ = await self.collect(memory)
        self._unreported = {**dict.fromkeys(removed), **files}

    async def collect(self, memory: MemoryAccount) -> Collected:
        """Copy the files that have changed, and say which those are."""
        problem = None
        if not self._must_clear and (folder := self._folder) and folder.is_usable:
            # Only a guest's supervisor can tell that no file has been touched.
            self._must_scan |= folder.take_touched() or not self._is_confined
            try:
                problem = await self._copy_changes(folder, memory) if self._must_scan else None
            except (OSError, SandboxUnavailable) as error:
                return Collected({}, [], f"the working folder could not be read: {error}")
        news, self._unreported, self.may_have_changed = self._unreported, {}, False
        files = {n: data for n, data in news.items() if data is not None and self.get(n) is data}
        removed = [name for name, data in news.items() if data is None and name not in self._copies]
        return Collected(files, sorted(removed), problem)

    async def changes(self, *, for_a_patch: bool = True) -> dict[str, Changes]:
        """Compare each writable mount, as it was last collected, with its original."""
        found = {}
        for name, mount in list(self._mounts.items()):
            if mount.mount.writable:
                compare = partial(mount.compare, self.as_bytes(), for_a_patch=for_a_patch)
                found[name] = (await run_in_thread(compare) if mount.originals else compare())()
        return found

    def as_it_is_now(self, name: str) -> tuple[Mounted, dict[str, bytes]]:
        """Return a mount with its changed files, also in mid-run. Call it through `in_slices`."""
        mount, folder, copies = self._mounts[name], self._folder, self._copies
        top = f"{name}/"
        held = {n: copy.data for n, copy in copies.items() if n.startswith(top)}
        if not (folder and mount.placed and mount.mount.writable and self.may_have_changed):
            return mount.state, held

        def look() -> tuple[Mounted, dict[str, bytes]]:
            scan = Scan(folder, copies, self._mounts, self._disk)
            files = scan.read({n: v.size for n, v in scan.changed.items() if n.startswith(top)})
            files |= {n: held[n] for n in held if n in scan.unchanged or n in scan.left_out}
            record = mount.with_touched([*files, *scan.gone], scan.executable)
            return mount.state._replace(record=record.encoded()), files

        return wait_for_thread(look)

    def clear(self) -> None:
        """Forget the files and the mounts, and start to remove the folder."""
        self._replace_copies({})
        folder, self._folder, self._unwritten, self._left_out = self._folder, None, {}, set()
        self._must_clear = self._must_scan = self.may_have_changed = False
        self._unreported, self._mounts = {}, {}
        if folder:
            self._removal = folder.remove_soon()

    async def wait_until_removed(self) -> None:
        if self._removal:
            with anyio.CancelScope(shield=True), suppress(SandboxUnavailable):
                await run_in_thread(self._removal.join)

    async def _copy_changes(self, folder: WorkingFolder, memory: MemoryAccount) -> str | None:
        """Bring the copies up to date, and describe any files that had to be left out."""
        await self.changes(for_a_patch=False)  # what has been applied shows only before it changes
        scanned = self._copies
        scan = await run_in_thread(partial(Scan, folder, scanned, self._mounts, self._disk))
        # A file that the host has added during the run replaces what is on the disk.
        kept = {name: copy for name, copy in self._copies.items() if name in self._unwritten}
        kept = {name: c for name, c in scan.unchanged.items() if name in self._copies} | kept
        # A mount's file that cannot be collected keeps its last copy, or it would count as removed.
        in_mounts = (n for n in (*scan.changed, *scan.left_out) if n.split("/")[0] in self._mounts)
        last = {name: self._copies[name] for name in in_mounts if name in self._copies}
        gone = self._copies.keys() - kept.keys() - scan.changed.keys() - scan.left_out.keys()
        self._rewritten |= scan.rewritten
        self._replace_copies(last | kept)
        self._note(dict.fromkeys([*gone, *scan.gone]), scan)
        accounts = {name: MemoryAccount(memory) for name in sorted(scan.changed.keys() - kept)}
        try:
            wanted = {}
            for count, (name, account) in enumerate(accounts.items(), 1):
                try:
                    account.take(scan.changed[name].size + len(name) + _BYTES_PER_FILE)
                    wanted[name] = scan.changed[name].size
                except MemoryRefused as error:
                    scan.left_out[name] = str(error)
                if not count % _FILES_AT_ONCE:
                    await anyio.lowlevel.checkpoint()
            made = await run_in_thread(partial(scan.read, wanted)) if wanted else {}
            made = {name: data for name, data in made.items() if name not in self._unwritten}
            new = {n: Copy(data, scan.changed[n], accounts.pop(n)) for n, data in made.items()}
            self._replace_copies(self._copies | new)
            self._note(made, scan)
        finally:
            for account in accounts.values():
                account.give_back()
        problems = {name: why for name, why in scan.left_out.items() if name not in self._left_out}
        self._left_out, self._must_scan = set(scan.left_out), bool(scan.left_out)
        return _described(problems) if problems else None

    def _note(self, news: Mapping[str, bytes | None], scan: Scan) -> None:
        self._unreported |= news
        for mount in self._mounts.values() if news else ():
            mount.record = mount.with_touched(news, scan.executable)

    def _replace_copies(self, copies: dict[str, Copy]) -> None:
        for name, old in self._copies.items():
            if name not in copies or copies[name].memory is not old.memory:
                old.memory.give_back()
        self._copies, self._as_bytes = copies, None
        self._rewritten &= copies.keys()


@contextmanager
def _as_sandbox_error(action: str = "write the sandbox's working folder") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = SandboxUnavailable if is_shortage(error) else SandboxError
        raise kind(f"cannot {action}: {error}") from error


def _described(problems: Mapping[str, str]) -> str:
    shown = list(problems.items())[:_PROBLEMS_SHOWN]
    more = len(problems) - len(shown)
    return (
        "these files stay in the working folder, but were not collected or saved: "
        + ", ".join(f"{cut(sendable(name), 100)!r} ({reason})" for name, reason in shown)
        + (f", and {more:,} more" if more else "")
    )
