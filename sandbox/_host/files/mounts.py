"""`Mount`: one of the user's folders, and what a sandbox may see of it."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

from sandbox._wire import bounds
from sandbox._wire.text import sendable

_CHARACTERS_BESIDE_A_NAME = 20


@dataclass(frozen=True, init=False)
class Mount:
    """A folder that a sandbox works on where it is. Give it in `files`, under a name.

        files = {"repo": Mount("shop", writable=True, exclude=[".git", ".env"])}
        outcome = await orc.execute(Coder, "Rename the flag.", files=files)
        print(outcome.changes["repo"].diff())

    A read-only mount is not copied, and does not count towards the disk limit. A writable one is a
    private copy on the disk, and the original changes only at `Changes.apply`. The sandbox gets the
    files that are there when it first needs them. Links that lead out of the folder or to an
    excluded path are left out, and so are devices, pipes and sockets.

    Args:
        path: The folder.
        writable: Whether snippets may change their copy of it.
        exclude: What the sandbox may neither read nor write, as the lines of a `.gitignore`. So
            `".env"` is that name at any depth, and `"config/*.key"` starts from the top. An
            absolute path inside the folder works too.

    Raises:
        TypeError: `exclude` is one string, or holds something that is not a pattern.
        ValueError: A pattern is blank or malformed, or leaves the folder.
    """

    path: Path
    """The folder, as an absolute path with no links."""
    writable: bool
    """As it was given."""
    exclude: tuple[str, ...]
    """The patterns, relative to the folder."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        writable: bool = False,
        exclude: Sequence[str | os.PathLike[str]] = (),
    ) -> None:
        if isinstance(exclude, str | os.PathLike):
            raise TypeError(f"exclude is a list of patterns: write [{exclude!r}]")
        given = Path(path).expanduser().absolute()
        patterns = tuple(_pattern(os.fspath(each), given) for each in exclude)
        vars(self).update(path=given.resolve(), writable=bool(writable), exclude=patterns)
        _matcher(patterns)


class MountEntry(NamedTuple):
    path: str
    """From the top of the mount, with forward slashes."""
    kind: Literal["folder", "file", "link", "withheld"]
    """A special file is withheld, and so is a link that leads to nothing that the mount has."""
    target: str = ""
    """Where a link leads, from the top of the mount."""


class Mounted(NamedTuple):
    """A mount that has been checked, with the record of what a sandbox has changed in it."""

    mount: Mount
    """As the user gave it."""
    size: int = 0
    """The bytes of its files."""
    files: int = 0
    """How many files it has."""
    folders: int = 0
    """How many folders it has."""
    outline: Sequence[tuple[str, int]] = ()
    """Its first two levels: each file, and each folder with a slash and its number of files.

    It has as many as fit in 1,700 characters, with 20 to spare for each.
    """
    record: bytes = b""
    """Which of its files have been changed, and from what. It names no path outside the mount."""


def mounted_again(records: Mapping[str, bytes], given: Mapping[str, Mounted]) -> dict[str, Mounted]:
    """Join the stored record of each mount to the folder that the user has given for it.

    Args:
        records: The `record` of each mount that a session had, by its name.
        given: What `read_mounts` returned.

    Raises:
        ValueError: One has not been given. What is stored never grants a path.
    """
    for name in sorted(records.keys() - given.keys()):
        raise ValueError(
            f"it had a mount named {name!r}, and a mount's path is never saved. Give it again, as "
            f"in files={{{name!r}: Mount(...)}}"
        )
    return {name: given[name]._replace(record=record) for name, record in records.items()}


def is_excluded(mount: Mount, path: str) -> bool:
    """A folder's path ends with a slash. All that is below an excluded folder is excluded."""
    parents = (path[: end + 1] for end, letter in enumerate(path) if letter == "/")
    return any(map(_matcher(mount.exclude), (path, *parents)))


def entries_of(mount: Mount) -> Iterator[MountEntry]:
    """Yield what is not excluded, each folder before what it holds. This may raise `OSError`."""
    waiting, matches = [""], _matcher(mount.exclude)
    for folder in waiting:
        if folder.count("/") >= bounds.FOLDER_DEPTH - 1:
            raise OSError(0, f"it is {bounds.FOLDER_DEPTH} folders deep", mount.path / folder)
        try:
            with os.scandir(mount.path / folder) as scan:
                found = list(scan)
        except FileNotFoundError:
            if folder:  # it has been removed since it was listed
                continue
            raise
        for each in found:
            path = folder + each.name
            if each.is_dir(follow_symlinks=False):
                if not matches(f"{path}/"):
                    waiting.append(f"{path}/")
                    yield MountEntry(path, "folder")
            elif not matches(path):
                is_file = each.is_file(follow_symlinks=False)
                yield MountEntry(path, "file") if is_file else _link_or_withheld(mount, path)


def surveyed(mount: Mount, most_entries: float) -> Mounted:
    """Measure a mount, or raise `OSError`. It stops once it is past `most_entries`."""
    size = files = folders = 0
    outline, top = Counter[str](), f"{mount.path}/"
    for path, kind, _ in entries_of(mount):
        parts = path.split("/", 2)
        if kind == "folder":
            folders += 1
            outline.update({f"{path}/": 0} if len(parts) < 3 else {})
        elif kind != "withheld":
            files += 1
            with suppress(FileNotFoundError):
                size += os.lstat(top + path).st_size
            if len(parts) > 1:
                outline[f"{parts[0]}/"] += 1
            outline[path if len(parts) < 3 else f"{parts[0]}/{parts[1]}/"] += 1
        if files + folders > most_entries:
            break
    return Mounted(mount, size, files, folders, _shortened(outline))


def _shortened(outline: Mapping[str, int]) -> list[tuple[str, int]]:
    """Keep the top level first, and then equally many of what each of its folders holds."""
    taken, ranked = Counter[str](), []
    for path in sorted(outline, key=lambda path: (not path.endswith("/"), path)):
        parent = path[:-1].rpartition("/")[0]
        taken[parent] += 1
        ranked.append((bool(parent), taken[parent], path))
    kept, room = [], bounds.OUTLINE_CHARACTERS
    for *_, path in sorted(ranked):
        if (room := room - len(name := sendable(path)) - _CHARACTERS_BESIDE_A_NAME) < 0:
            break
        kept.append((name, outline[path]))
    return sorted(kept, key=lambda item: (item[0][:-1].count("/"), item[0]))


def _link_or_withheld(mount: Mount, path: str) -> MountEntry:
    real = Path(os.path.realpath(mount.path / path))
    is_folder = os.path.isdir(real)  # noqa: PTH112  (unlike `Path`'s, it never raises)
    if real.is_relative_to(mount.path) and (is_folder or os.path.isfile(real)):  # noqa: PTH113
        target = real.relative_to(mount.path).as_posix()
        if target == "." or not is_excluded(mount, target + "/" * is_folder):
            return MountEntry(path, "link", target)
    return MountEntry(path, "withheld")


def _pattern(given: str, folder: Path) -> str:
    """Rewrite the paths that people write and that, as patterns, would silently match nothing."""
    if not isinstance(given, str):
        raise TypeError(f"a pattern in exclude must be text, not {given!r}")
    if not given.strip("/. ") or ".." in given.split("/"):
        raise ValueError(f"exclude has {given!r}, which names nothing inside the folder")
    for top in (folder, folder.resolve()):
        if given.startswith(f"{top}/"):
            return given.removeprefix(str(top))
    return given[1:] if given.startswith("./") else given


@lru_cache(maxsize=256)
def _matcher(patterns: tuple[str, ...]) -> Callable[[str], bool]:
    if not patterns:
        return lambda path: False
    from pathspec import GitIgnoreSpec

    # A name such as `notes[1].txt` or `#todo` also stands for itself.
    escaped = [_literally(each) for each in patterns if not each.startswith("!")]
    # pathspec's expressions do not match across a line feed, which a folder's name may have.
    spec = GitIgnoreSpec.from_lines(each.replace("\n", "\0") for each in (*escaped, *patterns))
    return lambda path: spec.match_file(path.replace("\n", "\0"))


def _literally(pattern: str) -> str:
    return "".join(f"\\{letter}" if letter in "\\[]*?#" else letter for letter in pattern)
