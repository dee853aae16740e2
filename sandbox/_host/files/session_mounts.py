"""One mount of one session: what its guest was given, and which of that has been changed since.

The bytes of a changed file are among the session's other files. A file that is in `originals` and
not among those has been removed.
"""

import stat
from collections.abc import Callable, Mapping
from contextlib import suppress

import msgspec

from sandbox._host.files import originals
from sandbox._host.files.changes import Changes
from sandbox._host.files.given_files import checked_name
from sandbox._host.files.mounts import Mounted, is_excluded
from sandbox._host.files.originals import Original
from sandbox._host.files.patches import Change
from sandbox._host.files.placing import Placed, Signature, signature

Originals = dict[str, Original | None]


class SessionMount:
    """Threads read this, so its maps are replaced and never changed."""

    def __init__(self, name: str, given: Mounted) -> None:
        self.name, self.mount, self._given = name, given.mount, given
        self.placed: Placed | None = None
        self.originals = _decoded(given.record)
        """What each file that has been touched was before. A new file has `None`."""
        self._examined: dict[str, tuple[Signature | None, bytes | None]] = {}
        """Each of those as it last was in the user's folder, with its bytes if they were needed."""
        if self.originals and not self.mount.writable:
            raise ValueError(f"files: {name!r} has changes, so it must be mounted as writable")
        for path in filter(self.refusal, self.originals):
            raise ValueError(f"files: {path!r} in {name!r} has changes, so it cannot be excluded")

    @property
    def state(self) -> Mounted:
        return self._given

    def with_touched(self, paths: list[str]) -> Mounted:
        """Return the state with these files counted as touched, and leave this one as it is."""
        copies = self.placed.copies if self.placed else {}
        touched = {path: copies[path][1] if path in copies else None for path in paths}
        return self._given._replace(record=msgspec.msgpack.encode(touched | self.originals))

    def note_touched(self, paths: list[str]) -> None:
        if not self.originals.keys() >= set(paths):
            self._given = self.with_touched(paths)
            self.originals = msgspec.msgpack.decode(self._given.record, type=Originals)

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
        earlier, examined, found, changes = self.originals, {}, Originals(), {}
        for path, original in earlier.items():
            after = files.get(f"{self.name}/{path}")
            seen, before = self._examined.get(path, (None, None))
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
            found[path], examined[path] = original, (seen, before if original else None)
            if not (original.is_same(after) if original else after is None):
                changes[path] = Change(original, examined[path][1], after)

        def keep() -> Changes:
            if self.originals is earlier:
                self._examined = examined
                if found != earlier:
                    self.originals = found
                    self._given = self._given._replace(record=msgspec.msgpack.encode(found))
            return Changes(self.mount.path, changes)

        return keep


def _decoded(record: bytes) -> Originals:
    try:
        found = msgspec.msgpack.decode(record, type=Originals) if record else {}
    except msgspec.DecodeError:
        raise ValueError("the record of a mount's changes is damaged") from None
    return {checked_name(path): original for path, original in found.items()}
