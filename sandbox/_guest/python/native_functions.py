"""Replaces native functions of the standard library with ones of our own."""

import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, Self

_DESCRIPTION = ("__module__", "__name__", "__qualname__", "__doc__")


class _Replacement(staticmethod):  # type: ignore[type-arg]
    """Behaves as a native function does: it is never bound to an instance, and never copied."""

    @classmethod
    def of(cls, original: Callable[..., Any], function: Callable[..., Any]) -> Self:
        # From Python 3.15, staticmethod.__new__ refuses a second argument.
        replacement = cls(function)
        description = {name: getattr(original, name) for name in _DESCRIPTION}
        vars(replacement).update(description, _original=original)
        return replacement

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        return self

    def __reduce__(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return f"<built-in function {self.__name__}>"


def replace_functions(module: ModuleType, functions: Mapping[str, Callable[..., Any]]) -> None:
    """Replace a module's functions, there and in each loaded module that has imported them."""
    # An original's id stays its own, because its replacement keeps it.
    by_id = {}
    for name, function in functions.items():
        original = getattr(module, name)
        by_id[id(original)] = _Replacement.of(original, function)
    for loaded in list(sys.modules.values()):
        names = getattr(loaded, "__dict__", {})
        if not by_id.keys().isdisjoint(map(id, names.values())):
            names.update({n: by_id[id(value)] for n, value in names.items() if id(value) in by_id})
