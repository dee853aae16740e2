"""Runs the Python files of the working folder as modules, under the policy of snippets.

Unlike Python, it forgets a module whose file has changed, along with the modules that import it.
"""

import os
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from hashlib import sha256
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec

from sandbox._guest.missing_files import MissingFiles
from sandbox._guest.python.language import standard_modules
from sandbox._guest.python.language.evaluation import compile_module
from sandbox._guest.python.language.folder_finder import FolderFinder, Found
from sandbox._guest.python.language.outdated import OutdatedVariables, forward
from sandbox._guest.python.script import publish_source

FILE_PREFIX = "./"
"""Starts the file name in such a module's code. The folder's own path differs between guests."""


class Loaded(msgspec.Struct):
    module: ModuleType
    found: Found
    digest: bytes
    imports: set[str] = set()

    def has_changed(self) -> bool:
        return _digest(_source(self.found.file)) != self.digest


class _Loader(SourceFileLoader):
    """Python's loader gives a package's data files to `importlib.resources` and `pkgutil`."""

    run: Callable[[ModuleType], None]

    def exec_module(self, module: ModuleType) -> None:
        self.run(module)


class FolderModules:
    """A finder for `sys.meta_path`. It finds nothing until `install` is called."""

    def __init__(self, import_module: Callable[[str], ModuleType]) -> None:
        self.finder: FolderFinder | None = None
        self.loaded: dict[str, Loaded] = {}
        self.names: set[str] = set()
        """Those of all the modules that have been loaded, even if they are forgotten by now."""
        self.outdated = OutdatedVariables()
        self.import_module = import_module
        self._builtins: dict[str, Any] = {}
        self._is_between_runs: Callable[[], bool] = bool
        self._loading: list[str] = []
        self._failed: dict[str, Loaded] = {}
        self._wanted = ""
        self._is_watching = False

    def install(self, builtins: dict[str, Any], is_between_runs: Callable[[], bool]) -> None:
        self.finder = FolderFinder()
        self._builtins, self._is_between_runs = builtins, is_between_runs
        sys.meta_path.insert(0, self)

    def has(self, name: str) -> bool:
        """Say whether a module's top-level package is in the folder, and free to be imported."""
        top = name.partition(".")[0]
        if top in self.loaded:
            return True
        if top in sys.modules or standard_modules.is_standard(top) or self._is_between_runs():
            return False
        return bool(self.finder and self.finder.find(top))

    def name_clash(self, name: str) -> str:
        """Return a sentence on a file that cannot be imported because its name is taken, or ""."""
        top = name.partition(".")[0]
        found = self.finder and top not in self.loaded and self.finder.find(top)
        if not (self.finder and found and _source(found.file) is not None):
            return ""
        file = self.finder.relative(found.file)
        return f"The sandbox has its own '{top}', so give {file} another name to import it."

    def why_not(self, name: str) -> str:
        """Say why a module, which `has` does not find, is none of the folder's."""
        file = f"{name.partition('.')[0]}.py"
        missing = f"So can your own files, but there is no {file} here or on sys.path."
        return self.name_clash(name) or f"{missing} {MissingFiles().for_path(file)}".rstrip()

    def load(self, name: str, wanted: Sequence[str], importer: object) -> ModuleType:
        """Do what `__import__` does. `importer` is the name of the module whose code asks."""
        asker = self.loaded.get(str(importer))
        if not asker:
            self.forget_changed()
        for each in filter(None, (asker, *map(self.loaded.get, self._loading[-1:]))):
            each.imports.update([name], (f"{name}.{part}" for part in wanted))
        self._wanted = name.partition(".")[0]
        try:
            module = __import__(name, fromlist=wanted)
        finally:
            self._wanted = ""
        for part in wanted:
            # A package still has a submodule that was forgotten, so Python has not looked for it.
            if self.outdated.is_forwarder(getattr(module, "__dict__", {}).get(part), name, part):
                __import__(f"{name}.{part}")
        if importer == "__main__":
            self.outdated.note_import(name, module, wanted)
        return module

    def find_spec(self, name: str, path: Any = None, target: object = None) -> ModuleSpec | None:
        # Loading a snapshot must run no file, even if a pickle names a module.
        if not self.finder or self._is_between_runs():
            return None
        parent, _, last = name.rpartition(".")
        if parent not in self.loaded if parent else standard_modules.is_standard(name):
            return None
        found = self.finder.find(last, list(path) if parent else None)
        # A library that imports an installed package must get that, whatever the folder has.
        if not found or (not parent and name != self._wanted and PathFinder.find_spec(name)):
            return None
        return self._spec(name, found)

    def add_empty(self, name: str, found: Found, digest: bytes) -> Loaded:
        """Make a module without running its file, for a snapshot to fill."""
        own = self.loaded.get(name)  # the setup may have imported it
        module = sys.modules[name] = (
            own.module if own else module_from_spec(self._spec(name, found))
        )
        return self._add(name, Loaded(module, found, digest))

    def forget_changed(self) -> None:
        if not self.loaded or self._loading:
            return
        # A module may have caught the failure of an import, which could succeed by now.
        repaired = {name for name, each in self._failed.items() if each.has_changed()}
        self._failed = {name: each for name, each in self._failed.items() if name not in repaired}
        self.forget(
            [
                name
                for name, each in self.loaded.items()
                if name not in sys.modules or each.has_changed() or repaired & each.imports
            ]
        )

    def forget(self, names: Collection[str], spared: Collection[str] = ()) -> None:
        """Have these modules run again at their next use, and all that depend on them."""
        pending = list(names)
        for name in pending:
            if not (self.finder and (old := self.loaded.pop(name, None))):
                continue
            sys.modules.pop(name, None)
            self.outdated.note_change(name, self.finder.relative(old.found.file))
            forward(old.module, name, self.import_module)
            pending += [
                other
                for other, each in self.loaded.items()
                if other not in spared and (name in each.imports or other.startswith(f"{name}."))
            ]

    def _spec(self, name: str, found: Found) -> ModuleSpec:
        loader = _Loader(name, found.file)
        loader.run = lambda module: self._run(module, name, found)
        spec = ModuleSpec(name, loader, origin=found.file)
        spec.submodule_search_locations = found.folders and found.folders[:]
        spec.has_location = found.has_file
        return spec

    def _add(self, name: str, loaded: Loaded) -> Loaded:
        if not self._is_watching:
            self._is_watching = True
            sys.addaudithook(self._notice_writing)
        self.names.add(name)
        self._failed.pop(name, None)
        self.loaded[name] = loaded
        vars(loaded.module)["__builtins__"] = self._builtins
        return loaded

    def _run(self, module: ModuleType, name: str, found: Found) -> None:
        assert self.finder
        is_package_only = found.folders and not found.has_file
        data = None if is_package_only else Path(found.file).read_bytes()
        source, file = decode_source(data or b""), self.finder.relative(found.file)
        code = compile_module(source, FILE_PREFIX + file, f"file {file}")
        publish_source(found.file, source)
        if sys.modules.get(name) is not module:  # its caller has made it from a spec, for itself
            vars(module)["__builtins__"] = self._builtins
            return exec(code, vars(module))
        if name in self.loaded:  # a snippet has taken it out of `sys.modules`
            self.forget([name])
            sys.modules[name], module.__class__ = module, ModuleType
        earlier = set(self.loaded)
        loaded = self._add(name, Loaded(module, found, _digest(data)))
        self._loading.append(name)
        try:
            return exec(code, vars(module))
        except BaseException:
            self._failed[name] = loaded
            self.forget([name], spared=earlier)  # its importer may catch the error
            raise
        finally:
            self._loading.remove(name)

    def _notice_writing(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Forget a module as its file is written, since `unittest` imports without asking us."""
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            target = arguments[0]
        elif event == "os.rename":
            target = arguments[1]
        else:
            return
        with suppress(TypeError, OSError):  # it is a descriptor, or the current folder is gone
            file = os.path.normpath(Path(os.fsdecode(target)).absolute())
            if not self._loading:
                self.forget([name for name, each in self.loaded.items() if each.found.file == file])


def _source(file: str) -> bytes | None:
    try:
        return Path(file).read_bytes()
    except OSError:
        return None


def _digest(source: bytes | None) -> bytes:
    return b"" if source is None else sha256(source).digest()
