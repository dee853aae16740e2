"""Gives snippets cooperative versions of standard names, while libraries keep the real ones."""

import sys
from types import FrameType, ModuleType
from typing import Any

from sandbox._guest.python.language.policy import STOP_IF_HALTED

_NOT_PACKAGES = sys.stdlib_module_names | {"sandbox"}


def stand_in(module: ModuleType, **replacements: object) -> None:
    """Make a snippet that looks up one of these names in `module` get the replacement."""
    attributes = {name: _StandIn(module, name, value) for name, value in replacements.items()}
    # Without a lookup of its own, newer Pythons read straight from the module's dict in a loop.
    usual = {"__module__": "builtins", "__getattr__": ModuleType.__getattribute__}
    module.__class__ = type("module", (type(module),), usual | attributes)


def replacements_in(module: ModuleType) -> dict[str, object]:
    """Return what snippets get in place of a module's own globals."""
    return {
        name: each.replacement
        for kind in type(module).__mro__[-3::-1]
        for name, each in vars(kind).items()
        if type(each) is _StandIn
    }


def is_snippet(frame: FrameType) -> bool:
    return STOP_IF_HALTED in frame.f_builtins


def is_working_for_snippet() -> bool:
    """Say whether only the standard library lies between here and a snippet's code."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_snippet(frame):
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_PACKAGES:
            return False
        if frame.f_code.co_qualname == "Thread.start":
            return False  # a real executor holds its real locks while it waits for a new thread
        frame = frame.f_back
    return True


class _StandIn:
    def __init__(self, module: ModuleType, name: str, replacement: object) -> None:
        self._name = name
        self.replacement = replacement
        self.original = vars(module).get(name)
        self.is_patched = False
        """Whether something else has been assigned, as `mock.patch` does."""

    def __get__(self, module: ModuleType | None, owner: object = None) -> Any:
        if module is None:
            return self
        caller = sys._getframe(1)
        if caller.f_code.co_name == "checked_getattr":
            caller = caller.f_back or caller
        # The import system only checks that a name exists, which must not load the real thing.
        is_import = caller.f_code.co_name == "_handle_fromlist"
        if (is_import or is_snippet(caller)) and not self.is_patched:
            return self.replacement
        names = vars(module)
        if self._name in names:
            return names[self._name]
        raise AttributeError(self._name)  # the module's own `__getattr__` is asked next

    def __set__(self, module: ModuleType, value: object) -> None:
        is_restored = value is self.original or value is self.replacement
        self.is_patched = not is_restored
        if is_restored and self.original is None:
            vars(module).pop(self._name, None)
        else:
            vars(module)[self._name] = self.original if is_restored else value

    def __delete__(self, module: ModuleType) -> None:
        vars(module).pop(self._name, None)
        self.is_patched = self.original is not None


class AlsoReal(type):
    """The metaclass of a stand-in whose `isinstance` also accepts the class in its `_real`."""

    def __instancecheck__(cls, instance: object) -> bool:
        real = vars(cls).get("_real", ())
        return isinstance(instance, real) or super().__instancecheck__(instance)
