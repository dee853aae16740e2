"""The objects that every guest has, and that a snapshot therefore refers to by name."""

import enum
import importlib
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from sandbox._guest.python.concurrency.stand_ins import replacements_in
from sandbox._guest.python.language.imports import Importer
from sandbox._guest.python.language.outdated import Forwarder, forward
from sandbox._guest.python.stored import Reduction, Unsavable, stored

_BUILTINS, _PRELUDE = "<builtins>", "<prelude>"
_VALUES = frozenset({type(None), bool, int, float, str, bytes, tuple, frozenset, ModuleType})
_GUEST = __name__.partition(".")[0]


class KnownNames:
    """Knows modules' globals, such as `sys.stdout`. A copy of one would not be the module's own."""

    def __init__(
        self, importer: Importer, builtins: Mapping[str, Any], prelude: Mapping[str, Any]
    ) -> None:
        self.host: dict[str, object] = {}
        """The host's functions and namespaces."""
        self.by_id: dict[int, tuple[str, str, object]] = {}
        """Each object is kept here, so that its id cannot be reused."""
        self._importer = importer
        self._others = {_BUILTINS: dict(builtins), _PRELUDE: prelude}
        self._scanned = {"__main__", "builtins"}
        self._count = 0
        for name, substitute in importer.substitutes.items():
            self._scan(name, vars(substitute))
        self.scan_new_modules()
        self._scan(_BUILTINS, builtins)
        self._scan(_PRELUDE, {k: v for k, v in prelude.items() if isinstance(v, type)})

    def scan_new_modules(self) -> None:
        """Call this soon after an import, before a snippet can put its own objects in a module."""
        if len(sys.modules) == self._count:
            return
        self._count = len(sys.modules)
        for name, module in list(sys.modules.items()):
            if name not in self._scanned and isinstance(module, ModuleType):
                self._scanned.add(name)
                if not (is_of_the_guest(name) or self.is_the_hosts(name)):
                    self._scan(name, vars(module) | replacements_in(module))

    def is_the_hosts(self, module: str) -> bool:
        """Say whether a module's source came from a snippet, the host or the working folder."""
        importer = self._importer
        return (
            module == "__main__"
            or module in importer.host_modules
            or module in importer.folder.names
        )

    def reference_to(self, value: object) -> Reduction | None:
        known = self.by_id.get(id(value))
        return (KnownNames._global, (self, *known[:2])) if known else None

    def reduce_module(self, module: ModuleType) -> Reduction:
        name = module.__name__
        if type(module) is Forwarder:
            return KnownNames._forgotten_module, (self, name)
        if module not in (sys.modules.get(name), self._importer.substitutes.get(name)):
            raise Unsavable
        return KnownNames.module, (self, name)

    def reduce_host_function(self, function: Any) -> Reduction:
        return KnownNames._host_function, (self, function.__name__)

    @stored
    def _host_function(self, name: str) -> object:
        return self.host[name]

    @stored
    def module(self, name: str) -> ModuleType:
        loaded = self._importer.folder.loaded.get(name)
        return loaded.module if loaded else self._importer.module(name)

    @stored
    def _forgotten_module(self, name: str) -> ModuleType:
        self._importer.folder.names.add(name)
        return forward(ModuleType(name), name, self._importer.module)

    @stored
    def _global(self, module: str, name: str) -> object:
        if module in self._others:
            return self._others[module][name]
        found = self._importer.substitutes.get(module) or importlib.import_module(module)
        names = vars(found) | replacements_in(found)
        # A later release may have moved it, and left a `__getattr__` behind, as numpy 2 has.
        return names[name] if name in names else getattr(found, name)

    def _scan(self, module: str, names: Mapping[str, Any]) -> None:
        package, by_id = module.partition(".")[0], self.by_id
        for name, value in names.items():
            if (kind := type(value)) in _VALUES:
                continue
            # An instance of another package's class is as likely to be a cached value, such as a
            # compiled pattern. Its name could be gone in the next version.
            is_its_own = (
                callable(value)
                or module == "sys"
                or str(kind.__module__).partition(".")[0] in (package, "builtins")
            )
            known = by_id.get(id(value))
            is_best = not known or (known[1].startswith("_") and not name.startswith("_"))
            if is_its_own and is_best and not isinstance(kind, enum.EnumType):
                by_id[id(value)] = module, name, value


def is_of_the_guest(module: str) -> bool:
    """Say whether a module is part of this package. Later releases need not have its names."""
    return module.partition(".")[0] == _GUEST


def is_importable(value: Any) -> bool:
    """Say whether a class or a function is where its own `__module__` and `__qualname__` say."""
    found: object = sys.modules.get(getattr(value, "__module__", None) or "")
    for part in value.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is value
