"""Finds the Python files of the working folder by the names under which they are imported."""

import os
import stat
import sys
from collections.abc import Callable
from importlib.machinery import FileFinder
from pathlib import Path
from typing import NamedTuple

INIT = "__init__.py"


class Found(NamedTuple):
    file: str
    """For a package that has no `__init__.py`, this is where one would be."""
    folders: list[str] | None
    """Where its submodules are, if it is a package."""

    @property
    def has_file(self) -> bool:
        return _has_mode(self.file, stat.S_ISREG)


class _NoModules(FileFinder):
    """Keeps Python's own loaders out of a folder. `pkgutil` can still list it."""

    def find_spec(self, fullname: str, target: object = None) -> None:
        return None


class FolderFinder:
    def __init__(self) -> None:
        """Make this in a guest that has just entered its working folder."""
        self.root = Path.cwd()
        # The temporary folder is beside the working folder.
        self._inside = f"{self.root.parent}{os.sep}"
        # Python's loaders would skip the policy, trust old bytecode, and let a file take the place
        # of a standard module that has yet to be loaded.
        sys.path_hooks.insert(0, self._hide)
        sys.dont_write_bytecode = True

    def find(self, name: str, folders: list[str] | None = None) -> Found | None:
        """Find a top-level module, or one in a package's `folders`, by Python's own rules."""
        if not name or os.sep in name:
            return None
        portions = []
        for folder in self._search_path() if folders is None else filter(self._is_ours, folders):
            path = os.path.normpath(Path(folder, name).absolute())
            if _has_mode(f"{path}/{INIT}", stat.S_ISREG):
                return Found(f"{path}/{INIT}", [path])
            if _has_mode(f"{path}.py", stat.S_ISREG):
                return Found(f"{path}.py", None)
            if _has_mode(path, stat.S_ISDIR) and path not in portions:
                portions.append(path)
        return Found(f"{portions[0]}/{INIT}", portions) if portions else None

    def relative(self, path: str) -> str:
        return os.path.relpath(path, self.root)

    def absolute(self, path: str) -> str:
        return os.path.normpath(self.root / path)

    def saved_path(self) -> list[tuple[int, str, bool]]:
        """List what snippets have added to `sys.path`, in a form that fits any working folder."""
        return [
            (at, self.relative(entry), True) if entry.startswith(os.sep) else (at, entry, False)
            for at, entry in enumerate(_entries())
            if self._is_ours(entry)
        ]

    def restore_path(self, saved: list[tuple[int, str, bool]]) -> None:
        sys.path[:] = [entry for entry in _entries() if not self._is_ours(entry)]
        for at, entry, is_absolute in saved:
            sys.path.insert(at, self.absolute(entry) if is_absolute else entry)

    def _search_path(self) -> list[str]:
        """The current folder stands where a script's own would, before the standard library."""
        entries = _entries()
        first = next((at for at, each in enumerate(entries) if not self._is_ours(each)), 0)
        try:
            here = [str(Path.cwd())]
        except OSError:  # it has been removed, and no relative name leads anywhere
            return [e for e in entries if e.startswith(self._inside)] + [str(self.root)]
        return [*filter(self._is_ours, entries[:first] + here + entries[first:]), str(self.root)]

    def _is_ours(self, entry: str) -> bool:
        return not entry.startswith(os.sep) or entry.startswith(self._inside)

    def _hide(self, entry: str) -> FileFinder:
        if not self._is_ours(str(entry)):
            raise ImportError
        return _NoModules(entry)


def _has_mode(path: str, test: Callable[[int], bool]) -> bool:
    """`Path.is_file` would raise for a link that is refused, or a name that is too long."""
    try:
        return test(Path(path).stat().st_mode)
    except (OSError, ValueError):
        return False


def _entries() -> list[str]:
    entries: list[object] = list(sys.path) if isinstance(sys.path, list) else []
    return [str(each) for each in entries if type(each) is str or isinstance(each, Path)]
