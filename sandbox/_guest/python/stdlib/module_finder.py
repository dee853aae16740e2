"""Gets the standard library's modules from the host, when a guest first needs each of them."""

import io
import linecache
import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from types import ModuleType
from typing import Any

from sandbox._guest.channel import Channel
from sandbox._wire.messages import ModuleFile

_LIBRARY = os.__file__.removesuffix("os.py")


class ModuleFinder:
    """The last finder on `sys.meta_path`, so a guest that can read the library never needs it."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def install(self) -> None:
        sys.meta_path.append(self)
        read_lines = linecache.updatecache

        # Tracebacks and `inspect` show the source of a module, also if the fork server loaded it.
        def updatecache(filename: str, module_globals: Any = None) -> list[str]:
            return read_lines(filename, module_globals) or self._cache_lines(filename)

        vars(linecache)["updatecache"] = updatecache

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        file = self._fetch(name)
        return (
            spec_from_file_location(name, file.path, loader=_Loader(name, file)) if file else None
        )

    def _cache_lines(self, filename: str) -> list[str]:
        path = filename.removeprefix(_LIBRARY).removesuffix(".py").removesuffix("/__init__")
        file = self._fetch(path.replace("/", "."))
        if file is None or file.path != filename:
            return []
        lines = io.StringIO(decode_source(file.source)).readlines()
        linecache.cache[filename] = (len(file.source), None, lines, filename)
        return lines

    def _fetch(self, name: str) -> ModuleFile | None:
        if self._channel.connected and name.partition(".")[0] in sys.stdlib_module_names:
            file = self._channel.find_module(name)
            return file if file.path else None
        return None


class _Loader(SourceFileLoader):
    """Python's own loader on files in memory. It compiles the source if the bytecode is stale."""

    def __init__(self, name: str, file: ModuleFile) -> None:
        super().__init__(name, file.path)
        self._file = file

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        # An ordinary loader takes over, so that the files' contents can be freed.
        module.__loader__ = SourceFileLoader(self.name, self.path)
        if module.__spec__:
            module.__spec__.loader = module.__loader__

    def path_stats(self, path: str) -> dict[str, Any]:
        return {"mtime": self._file.modified, "size": len(self._file.source)}

    def get_data(self, path: str) -> bytes:
        return self._file.source if path == self.path else self._file.bytecode

    def _cache_bytecode(self, *_: object) -> None:
        pass
