"""Gets libraries' modules from the host, when a guest first needs each of them."""

import io
import linecache
import sys
from collections.abc import Iterable
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from types import ModuleType
from typing import Any

from sandbox._guest.python.stdlib.library_files import LibraryFile, LibraryFiles
from sandbox._wire.libraries import STANDARD_LIBRARY


class ModuleFinder:
    """The last finder on `sys.meta_path`, so a guest that can read a library never needs it."""

    def __init__(self, files: LibraryFiles) -> None:
        self._files = files

    def install(self) -> None:
        sys.meta_path.append(self)
        read_lines = linecache.updatecache

        # Tracebacks and `inspect` show the source of a module, also if the fork server loaded it.
        def updatecache(filename: str, module_globals: Any = None) -> list[str]:
            return read_lines(filename, module_globals) or self._cache_lines(filename)

        vars(linecache)["updatecache"] = updatecache

    def find_spec(
        self, name: str, path: Iterable[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        is_standard = name.partition(".")[0] in sys.stdlib_module_names
        if path is None:
            path = [STANDARD_LIBRARY, *sys.path] if is_standard else sys.path
        portions = []
        for folder in path:
            stem = f"{folder}/{name.rpartition('.')[2]}"
            for source in (f"{stem}/__init__.py", f"{stem}.py"):
                if file := self._find(source, is_standard):
                    loader = _Loader(name, file, self._files)
                    return spec_from_file_location(name, source, loader=loader)
            for native in (stem + suffix for suffix in EXTENSION_SUFFIXES):
                if self._find(native):  # the fork server has mapped it, so it needs no opening
                    return spec_from_file_location(name, native)
            if (file := self._find(stem)) and file.kind == "folder":
                portions.append(stem)
        if not portions:
            return None
        namespace = ModuleSpec(name, None)
        namespace.submodule_search_locations = portions
        return namespace

    def _find(self, path: str, may_be_standard: bool = False) -> LibraryFile | None:
        is_standard = may_be_standard and path.startswith(f"{STANDARD_LIBRARY}/")
        return self._files.find(path) if is_standard or self._files.is_served(path) else None

    def _cache_lines(self, filename: str) -> list[str]:
        if not (file := self._find(filename, may_be_standard=True)):
            return []
        lines = io.StringIO(decode_source(file.readall())).readlines()
        linecache.cache[filename] = (file.size, None, lines, filename)
        return lines


class _Loader(SourceFileLoader):
    """Python's own loader on the host's files. It compiles the source if the bytecode is stale."""

    def __init__(self, name: str, source: LibraryFile, files: LibraryFiles) -> None:
        super().__init__(name, source.name)
        self._source: LibraryFile | None = source
        self._status = {"mtime": source.modified, "size": source.size}
        self._files = files

    def exec_module(self, module: ModuleType) -> None:
        try:
            super().exec_module(module)
        finally:
            self._source = None  # the module keeps its loader

    def path_stats(self, path: str) -> dict[str, Any]:
        return self._status

    def get_data(self, path: str) -> bytes:
        if not (file := (path == self.path and self._source) or self._files.find(path)):
            raise FileNotFoundError(path)
        file.seek(0)
        return file.readall()

    def _cache_bytecode(self, *_: object) -> None:
        pass
