"""Saves the modules of the working folder. Each of their globals is saved as a variable is.

So a new guest runs no file again, which could repeat its effects or find that it has been edited.
"""

import linecache
from pathlib import PurePath
from typing import Any

from sandbox._guest.python.language.folder_finder import Found
from sandbox._guest.python.language.folder_modules import FILE_PREFIX, FolderModules
from sandbox._guest.python.saving.definitions import Key, variables_in

_SET_BY_IMPORT = "__cached__"


def globals_of(modules: FolderModules) -> dict[Key, Any]:
    return {
        (module, name): value
        for module, each in modules.loaded.items()
        for name, value in (variables_in(vars(each.module)) | _docstring(each.module)).items()
        if name != _SET_BY_IMPORT
    }


def _docstring(module: object) -> dict[str, Any]:
    return {"__doc__": module.__doc__} if module.__doc__ else {}


def describe(modules: FolderModules, lost: list[str]) -> list[Any]:
    """Return what `add_empty_modules` needs in another guest, or nothing if that has no work."""
    if not (finder := modules.finder):
        return []
    incomplete = {name.rpartition(".")[0] for name in lost}
    described = [
        (
            name,
            finder.relative(each.found.file),
            each.found.folders and [*map(finder.relative, each.found.folders)],
            each.digest,
            sorted(each.imports & modules.loaded.keys()),
            name not in incomplete,
        )
        for name, each in modules.loaded.items()
    ]
    path = finder.saved_path()
    return [[str(finder.root), path, described]] if path or described else []


def add_empty_modules(modules: FolderModules, description: list[Any]) -> None:
    if not (finder := modules.finder):
        return
    _, path, described = description
    finder.restore_path(path)
    for name, file, folders, digest, imports, _ in described:
        found = Found(finder.absolute(file), folders and [*map(finder.absolute, folders)])
        modules.add_empty(name, found, digest).imports.update(imports)


def forget_inexact_modules(
    modules: FolderModules, description: list[Any], lost: list[str]
) -> list[str]:
    """Have the modules that lack a global run again at their next use, and return their names."""
    if not (finder := modules.finder):
        return []
    root, _, described = description
    inexact = {name.rpartition(".")[0] for name in lost}
    for name, file, *_, is_complete in described:
        # Restoring a function has put in only its own lines, which may be of an old version.
        linecache.cache[FILE_PREFIX + file] = (
            0,
            None,
            linecache.getlines(finder.absolute(file)),
            file,
        )
        # A module may have worked out paths from its `__file__`, in a folder that is gone.
        has_old_paths = root != str(finder.root) and any(
            root in str(value)
            for value in variables_in(vars(modules.loaded[name].module)).values()
            if type(value) is str or isinstance(value, PurePath)
        )
        if has_old_paths or not is_complete:
            inexact.add(name)
    before = set(modules.loaded)
    modules.forget(sorted(inexact))
    return sorted(before - modules.loaded.keys())
