"""Lets snippets import the modules whose source the host has given."""

import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from sandbox._guest.python.language.evaluation import compile_module
from sandbox._guest.python.language.policy import Refusal

FILE_PREFIX = "<module "


class HostModules:
    """A finder and loader. A module runs at its first import, under the policy of snippets."""

    def __init__(
        self,
        sources: Mapping[str, bytes],
        builtins: dict[str, Any],
        on_loaded: Callable[[str, dict[str, Any], bytes], None],
    ) -> None:
        self._on_loaded = on_loaded
        self._sources = sources
        self._builtins = builtins
        self._packages = {name[:i] for name in sources for i, c in enumerate(name) if c == "."}
        self.names = sorted({*sources, *self._packages})

    def install(self) -> None:
        for name in sys.modules.keys() & self.names:
            raise Refusal(
                f"the sandbox itself has a module named '{name}': give yours another name"
            )
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._sources and name not in self._packages:
            return None
        return ModuleSpec(name, self, is_package=name in self._packages)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Leave it to Python, which makes an ordinary module."""

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        source, filename = self._sources.get(name, b"").decode(), f"{FILE_PREFIX}{name}>"
        code = compile_module(source, filename, f"module {name}")
        vars(module).update(__builtins__=self._builtins, __file__=filename)
        exec(code, vars(module))
        self._on_loaded(name, vars(module), source.encode())
