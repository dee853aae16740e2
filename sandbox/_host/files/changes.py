"""`Changes`: what a sandbox has changed in a writable mount, and writing that to the original."""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from sandbox._host.base.errors import SandboxError
from sandbox._host.files import originals
from sandbox._host.files.mounts import Mounted
from sandbox._host.files.originals import Record
from sandbox._host.files.patches import Change, patch_of, renames_in
from sandbox._wire.folders import folders_of, opened_folder

_PATHS_SHOWN = 5
_NAME_KEPT = 50


class Changes:
    """All that has changed in a writable mount since it was mounted, or since it was last applied.

        changes = outcome.changes["repo"]
        print(changes.diff())
        changes.apply()

    It is falsy if nothing has changed. Paths are from the top of the mount.
    """

    def __init__(
        self, folder: Path, changes: Mapping[str, Change], applied: dict[str, Change]
    ) -> None:
        """`applied` belongs to the session, which starts again from what `apply` puts there."""
        self._folder, self._applied = folder, applied
        self._changes = dict(sorted(changes.items()))

    def __bool__(self) -> bool:
        return bool(self._changes)

    def __repr__(self) -> str:
        return (
            f"<Changes to {self._folder}: {len(self.files)} written, {len(self.removed)} removed>"
        )

    @property
    def files(self) -> dict[str, bytes]:
        """The bytes of each file that is new or changed."""
        return {path: c.after for path, c in self._changes.items() if c.after is not None}

    @property
    def removed(self) -> list[str]:
        """The files that were deleted, or renamed away."""
        return [path for path, change in self._changes.items() if change.after is None]

    def diff(self) -> str:
        """Return a patch that `git apply` takes in the mount's folder.

        A snippet wrote its text, so escape it before you show it on a terminal or in a page.

        Raises:
            SandboxError: An original was changed meanwhile, before its earlier text had been read.
        """
        if unknown := [p for p, c in self._changes.items() if c.original and c.before is None]:
            raise self._changed_meanwhile("There is no patch", unknown)
        return patch_of(self._changes)

    def apply(self) -> None:
        """Make these changes in the original folder: all of them, or none. This blocks.

        A file keeps its permissions, and one that already has its new bytes is left alone. As with
        git, a folder goes when its last file does.

        Raises:
            SandboxError: An original that this would touch has changed since it was mounted, or
                cannot be written. Nothing has then been changed.
        """
        try:
            with _locked(self._folder):
                due = {path: c for path, c in self._changes.items() if not self._is_done(path, c)}
                if conflicts := [path for path in due if not self._is_as_it_was(path, due)]:
                    raise self._changed_meanwhile("Nothing was applied", conflicts)
                if due:
                    self._write(due)
        except OSError as error:
            raise SandboxError(f"Nothing was applied to {self._folder}: {error}") from error
        self._applied.update(self._changes)

    def _changed_meanwhile(self, result: str, paths: list[str]) -> SandboxError:
        more = f", and {len(paths) - _PATHS_SHOWN:,} more" if len(paths) > _PATHS_SHOWN else ""
        return SandboxError(
            f"{result}, because these have changed in {self._folder} since it was mounted: "
            f"{', '.join(map(repr, paths[:_PATHS_SHOWN]))}{more}. The sandbox's versions are still "
            "in changes.files."
        )

    def _is_done(self, path: str, change: Change) -> bool:
        status = originals.status_of(self._folder, path)
        if change.after is None:
            return not status or stat.S_ISDIR(status.st_mode)
        if not (status and stat.S_ISREG(status.st_mode) and status.st_size == len(change.after)):
            return False
        return originals.read(self._folder, path, status) == change.after

    def _is_as_it_was(self, path: str, due: Mapping[str, Change]) -> bool:
        status = originals.status_of(self._folder, path)
        if original := due[path].original:
            data = status and originals.read(self._folder, path, status)
            return status is not None and original.is_same(data, status.st_mode)
        if status:  # a new file may take the place of a folder whose files all go
            inside = (self._folder / path).rglob("*")
            names = (
                p.relative_to(self._folder) for p in inside if p.is_symlink() or not p.is_dir()
            )
            return stat.S_ISDIR(status.st_mode) and all(name.as_posix() in due for name in names)
        above = {folder: originals.status_of(self._folder, folder) for folder in folders_of(path)}
        return all(not s or stat.S_ISDIR(s.st_mode) or name in due for name, s in above.items())

    def _write(self, due: Mapping[str, Change]) -> None:
        """Write the new files aside, and then only rename, so that every step can be undone."""
        written = {path: c.after for path, c in due.items() if c.after is not None}
        sources = renames_in(due)
        with ExitStack() as undo:
            aside = Path(tempfile.mkdtemp(prefix=".applying-", dir=self._folder))
            undo.callback(_remove_if_empty, aside)
            for number, (path, data) in enumerate(written.items()):
                undo.callback((aside / f"new-{number}").unlink, missing_ok=True)
                earlier = originals.status_of(self._folder, sources.get(path, path))
                _write_like(earlier, aside / f"new-{number}", data, due[path].is_executable)
            # In reverse order, a folder's files go before the folder does.
            for number, path in enumerate(sorted(due, reverse=True)):
                if originals.status_of(self._folder, path):
                    old = aside / f"old-{number}-{Path(path).name[-_NAME_KEPT:]}"
                    self._move(path, old, is_inward=False)
                    undo.callback(self._move, path, old, is_inward=True)
            for number, path in enumerate(written):
                self._make_folders(path, undo)
                self._move(path, aside / f"new-{number}", is_inward=True)
                undo.callback(self._move, path, aside / f"new-{number}", is_inward=False)
            undo.pop_all()
        shutil.rmtree(aside, ignore_errors=True)
        for folder in sorted({f for path in due for f in folders_of(path)}, reverse=True):
            with suppress(OSError):  # it still holds something
                self._remove_folder(folder)

    def _move(self, path: str, aside: Path, *, is_inward: bool) -> None:
        with originals.parent_of(self._folder, path) as (parent, last):
            if is_inward:
                os.rename(aside, last, dst_dir_fd=parent)
            else:
                os.rename(last, aside, src_dir_fd=parent)

    def _make_folders(self, path: str, undo: ExitStack) -> None:
        for folder in folders_of(path):
            with suppress(FileExistsError), originals.parent_of(self._folder, folder) as (at, last):
                os.mkdir(last, dir_fd=at)
                undo.callback(self._remove_folder, folder)

    def _remove_folder(self, folder: str) -> None:
        with originals.parent_of(self._folder, folder) as (parent, last):
            os.rmdir(last, dir_fd=parent)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keep another `apply` from writing between this one's checks and its renames."""
    import fcntl  # Windows lacks it

    with opened_folder(str(folder)) as descriptor:
        with suppress(OSError):  # some network file systems cannot lock a folder
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _remove_if_empty(aside: Path) -> None:
    if any(aside.iterdir()):
        raise SandboxError(f"apply failed, and originals that could not be put back are in {aside}")
    aside.rmdir()


def _write_like(
    earlier: os.stat_result | None, file: Path, data: bytes, is_executable: bool
) -> None:
    file.touch(0o777 if is_executable else 0o666)
    file.write_bytes(data)
    if earlier and stat.S_ISREG(earlier.st_mode):
        with suppress(PermissionError):
            os.chown(file, earlier.st_uid, earlier.st_gid)
        file.chmod(earlier.st_mode & 0o777)  # a snippet's bytes must not become set-user-ID


def mounted_with(mounted: Mounted, changes: Changes) -> Mounted:
    """Return a mount for another session, which is also to be given the files of these changes.

    Args:
        mounted: What `read_mounts` returned.
        changes: What a session has changed in that mount.
    """
    each = changes._changes.items()
    executable = frozenset(path for path, change in each if change.is_executable)
    record = Record({path: change.original for path, change in each}, executable)
    return mounted._replace(record=record.encoded())
