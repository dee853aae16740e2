"""One mount of one session: what its guest was given, and which of that has been changed since.

The bytes of a changed file are among the session's other files. A file that is in `originals` and
not among those has been removed.
"""

import stat
from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import suppress

import msgspec

from sandbox._host.files import originals
from sandbox._host.files.changes import Changes
from sandbox._host.files.given_files import checked_name
from sandbox._host.files.mounts import Mounted, is_excluded
from sandbox._host.files.originals import Original, Record
from sandbox._host.files.patches import Change
from sandbox._host.files.placing import Placed, Signature, signature


class SessionMount:
    """Threads read this, so its record is replaced and never changed."""

    def __init__(self, name: str, given: Mounted) -> None:
        self.name, self.mount, self._given = name, given.mount, given
        self.placed: Placed | None = None
        self.record = self._encoded = _decoded(given.record)
        self._examined: dict[str, tuple[Signature | None, bytes | None]] = {}
        """Each touched file as it last was in the user's folder, with its bytes if needed."""
        self._applied: dict[str, Change] = {}
        if self.originals and not self.mount.writable:
            raise ValueError(f"files: {name!r} has changes, so it must be mounted as writable")
        for path in filter(self.refusal, self.originals):
            raise ValueError(f"files: {path!r} in {name!r} has changes, but {self.refusal(path)}")

    @property
    def originals(self) -> Mapping[str, Original | None]:
        return self.record.originals

    @property
    def state(self) -> Mounted:
        if self._encoded is not self.record:
            self._given = self._given._replace(record=self.record.encoded())
            self._encoded = self.record
        return self._given

    def with_touched(self, names: Iterable[str], executable: Container[str]) -> Record:
        """Return the record with those of the session's files added that are in this mount."""
        copies, top = self.placed.copies if self.placed else {}, f"{self.name}/"
        paths = (name.removeprefix(top) for name in names if name.startswith(top))
        new = {p: copies[p][1] if p in copies else None for p in paths if p not in self.originals}
        if not new:
            return self.record
        scripts = (path for path in new if not new[path] and top + path in executable)
        return Record(self.record.originals | new, self.record.executable.union(scripts))

    def refusal(self, path: str) -> str | None:
        """Say why a snippet's file cannot become a change to the original, if it cannot."""
        if is_excluded(self.mount, path):
            return "that path is excluded from the mount"
        if ".git" in path.lower().split("/"):  # its settings can name programs for git to run
            return "git's own files cannot be changed"
        ends = (end for end, letter in enumerate(f"{path}/") if letter == "/")
        if self.placed and any(path[:end] in self.placed.withheld for end in ends):
            return "the original has a link there that leads out of the mount, or a special file"
        return None

    def compare(self, files: Mapping[str, bytes], *, for_a_patch: bool) -> Callable[[], Changes]:
        """Look at the originals of the touched files. This blocks, and changes nothing.

        One that has come to be as the sandbox has it, as after `apply`, is the new starting point.

        Returns:
            A function that keeps what was found, and returns the changes.
        """
        earlier, applied = self.record, self._applied.copy()
        found, examined, changes = {}, {}, {}
        for path, original in earlier.originals.items():
            after = files.get(f"{self.name}/{path}")
            seen, before = self._examined.get(path, (None, None))
            if done := applied.get(path):  # the user may have edited it again since
                mode = stat.S_IFREG | stat.S_IXUSR * done.is_executable
                mode = original.mode if original and stat.S_ISREG(original.mode) else mode
                seen, before = None, done.after
                original = None if before is None else Original.of(before, mode)
            with suppress(OSError):  # `apply` reports one that cannot be read
                status = originals.status_of(self.mount.path, path)
                if not status or stat.S_ISDIR(status.st_mode):
                    original = None if after is None else original
                elif signature(status) != seen or (for_a_patch and original and before is None):
                    seen, sizes = signature(status), (original and original.size, len(after or b""))
                    is_alike = status.st_size in sizes
                    data = originals.read(self.mount.path, path, status) if is_alike else None
                    if data is not None and data == after and stat.S_ISREG(status.st_mode):
                        original, before = Original.of(data, status.st_mode), after
                    elif for_a_patch and original and original.is_same(data, status.st_mode):
                        before = data
            before = before if original else None
            found[path], examined[path] = original, (seen, before)
            if not (original.is_same(after) if original else after is None):
                changes[path] = Change(original, before, after, path in earlier.executable)

        def keep() -> Changes:
            if self.record is earlier:
                self._examined = examined
                if found != earlier.originals:
                    self.record = Record(found, earlier.executable)
                for path, done in applied.items():
                    if self._applied.get(path) is done:
                        del self._applied[path]
            return Changes(self.mount.path, changes, self._applied)

        return keep


def _decoded(record: bytes) -> Record:
    try:
        found = msgspec.msgpack.decode(record, type=Record) if record else Record()
    except msgspec.DecodeError:
        found = None
    if found is None or any(checked_name(path) != path for path in found.originals):
        raise ValueError("the record of a mount's changes is damaged")
    return found
