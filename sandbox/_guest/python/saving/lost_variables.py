"""Stops a resumed snippet that reads a lost variable. It could catch a `NameError`."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn


class _Trap:
    """A key among the built-ins, which Python compares with a name that is not a global."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.stop: Callable[[str], NoReturn] | None = None

    def __hash__(self) -> int:
        return hash(self._name)

    def __eq__(self, other: object) -> bool:
        if self.stop and other == self._name:
            self.stop(self._name)
        return False


@contextmanager
def stopping_at(
    names: Collection[str],
    stop: Callable[[str], NoReturn],
    globals: dict[str, Any],
    modules: Collection[str],
) -> Iterator[None]:
    for name in names:
        # Any function of a module can read that module's globals, so there is no telling.
        if name in modules or "." in name:
            stop(name)
    builtins = globals["__builtins__"]
    # The setup may have defined a name again, or a built-in may have it.
    hidden = [
        (scope, name, scope.pop(name))
        for scope in (globals, builtins)
        for name in names
        if name in scope
    ]
    traps = [_Trap(name) for name in names]
    builtins.update(dict.fromkeys(traps))
    for trap in traps:
        trap.stop = stop
    try:
        yield
    finally:
        for trap in traps:
            trap.stop = None
            del builtins[trap]
        for scope, name, value in hidden:
            scope.setdefault(name, value)
