"""Keeps snippets from using, unawares, what an earlier version of a file has defined."""

import re
import sys
from collections.abc import Callable, Sequence
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

from sandbox._guest import hints

_LEVELS_SEARCHED, _ITEMS_SEARCHED = 2, 30


class Forwarder(ModuleType):
    """A module that has been forgotten. Its attributes are those of the file as it is now."""

    import_module: Callable[[str], ModuleType]

    def __getattribute__(self, name: str) -> Any:
        own = super().__getattribute__
        if _is_about_the_module(name):
            return own(name)
        return getattr(Forwarder.import_module(own("__name__")), name)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "__class__":
            return super().__setattr__(name, value)
        return setattr(Forwarder.import_module(self.__name__), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(Forwarder.import_module(self.__name__), name)

    def __dir__(self) -> list[str]:
        return dir(Forwarder.import_module(self.__name__))


def _is_about_the_module(name: str) -> bool:
    return name.startswith("__") and name not in ("__version__", "__all__", "__doc__")


def forward(
    module: ModuleType, name: str, import_module: Callable[[str], ModuleType]
) -> ModuleType:
    """Make a module a `Forwarder`. Its old functions keep their globals, and can be saved."""
    Forwarder.import_module = import_module
    vars(module).update(__name__=name, __spec__=None, __loader__=None)
    if type(module) is ModuleType:
        module.__class__ = Forwarder
    return module


class OutdatedVariables:
    """The variables that hold a function, a class, an instance or a constant of an old version."""

    def __init__(self) -> None:
        self._imported: dict[str, tuple[str, object]] = {}
        """The module and the value of each name that a snippet got with `from ... import`."""
        self._outdated: dict[str, tuple[str, object]] = {}
        """The file and the value of each variable."""
        self._reported: set[str] = set()

    @staticmethod
    def is_forwarder(value: object, package: str, name: str) -> bool:
        return type(value) is Forwarder and value.__name__ == f"{package}.{name}"

    def note_import(self, name: str, module: object, wanted: Sequence[str]) -> None:
        values = getattr(module, "__dict__", {})
        for each in values if "*" in wanted else wanted:
            if each in values and not each.startswith("__"):
                self._imported[each] = name, values[each]
                self._outdated.pop(each, None)

    def note_change(self, module: str, file: str) -> None:
        for name, value in list(_variables().items()):
            source, imported = self._imported.get(name, ("", None))
            is_imported = source == module and imported is value
            if (is_imported or module in _modules_of(value)) and not _is_module(value):
                self._outdated[name] = file, value
                self._reported.discard(name)

    def report(self, function: str | None, code: bytes) -> str:
        """Return a note on those that have just become outdated, and on any that a run names."""
        if not self._outdated:
            return ""
        variables, words = _variables(), set(re.findall(r"\w+", function or code.decode()))
        self._outdated = {
            name: entry
            for name, entry in self._outdated.items()
            if name in variables and variables[name] is entry[1]
        }
        due = {n: e[0] for n, e in self._outdated.items() if n in words or n not in self._reported}
        self._reported = set(self._outdated)
        return hints.outdated(due, "import")


def _variables() -> dict[str, Any]:
    return getattr(sys.modules.get("__main__"), "__dict__", {})


def _is_module(value: object) -> bool:
    return issubclass(type(value), ModuleType)


def _modules_of(value: Any, levels: int = _LEVELS_SEARCHED) -> list[object]:
    """List the modules whose code a value runs. None of that code runs to find out."""
    if type(value) in (list, tuple, set, dict) and levels:
        items = islice(value.values() if type(value) is dict else value, _ITEMS_SEARCHED)
        return [module for item in items for module in _modules_of(item, levels - 1)]
    if type(value) is MethodType:
        value = value.__func__
    if type(value) is FunctionType:
        return [value.__module__]
    kind = value if issubclass(type(value), type) else type(value)
    return [vars(each).get("__module__") for each in kind.__mro__]
