"""Replaces native functions of the standard library with ones that are written in Python."""

import sys
from collections.abc import Callable, Mapping
from functools import wraps
from types import BuiltinFunctionType, ModuleType
from typing import Any, Self


class _Replacement(staticmethod):  # type: ignore[type-arg]
    """Behaves as a native function does: it is never bound to an instance, and never copied."""

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        return self

    def __reduce__(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return f"<built-in function {self.__name__}>"


def replace_functions(module: ModuleType, functions: Mapping[str, Callable[..., Any]]) -> None:
    """Replace a module's functions, there and in each loaded module that has imported them."""
    replacements = {}
    for name, function in functions.items():
        original = getattr(module, name)
        replacements[original] = _Replacement(wraps(original)(function))
    for loaded in list(sys.modules.values()):
        names = getattr(loaded, "__dict__", {})
        for name, value in list(names.items()):
            if type(value) is BuiltinFunctionType and value in replacements:
                names[name] = replacements[value]
