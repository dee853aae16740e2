"""Gives the functions that a pickle calls names that do not depend on where their source is.

Snapshots are stored, so each such function has to keep its name and its parameters.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

F = TypeVar("F", bound=Callable[..., Any])
Reduction: TypeAlias = tuple[Any, ...]

MODULE = "<snapshot>"
_module = sys.modules[MODULE] = ModuleType(MODULE)
fillers: set[object] = set()
"""The functions that complete the object which is their first argument."""


class Unsavable(Exception):
    """An object cannot be brought back exactly."""


def stored(function: F) -> F:
    name = function.__name__.lstrip("_")
    assert not hasattr(_module, name)
    function.__module__, function.__qualname__ = MODULE, name
    setattr(_module, name, function)
    return function


def filler(function: F) -> F:
    fillers.add(function)
    return stored(function)


class Later:
    """Is saved as a call to a filler, which is made at the point where a pickle comes to it."""

    def __init__(self, function: Callable[..., None], *args: object) -> None:
        self.reduction = function, args
