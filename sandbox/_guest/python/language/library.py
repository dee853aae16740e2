"""The built-ins that snippets see."""

import builtins
import sys
from collections.abc import Callable
from functools import wraps
from types import MappingProxyType, ModuleType
from typing import Any, NoReturn

from sandbox._guest.channel import Channel
from sandbox._guest.python.language.evaluation import evaluators
from sandbox._guest.python.language.policy import (
    GETATTR,
    INSERTED_NAMES,
    INTERNAL_ATTRIBUTES,
    STOP_IF_HALTED,
    Refusal,
    internal_attribute_message,
)

_SPECIAL = INTERNAL_ATTRIBUTES | {"__dict__"}
_plain_vars = vars


class Halted(BaseException):
    """Unwinds a snippet that the host has ended."""


def check_attribute(name: object) -> None:
    if name in INTERNAL_ATTRIBUTES:
        raise Refusal(internal_attribute_message(str(name)))


@wraps(getattr)
def checked_getattr(target: object, name: str, *default: object) -> Any:
    value = getattr(target, name, *default)
    if name not in _SPECIAL or (default and value is default[0]):
        return value
    if name == "__dict__":
        return _without_internals(target, value)
    if name == "__getattribute__":
        return _checked_lookup(value)
    is_own_class = name == "__subclasses__" and getattr(target, "__module__", "") == "__main__"
    is_instance = name == "__self__" and not issubclass(type(value), ModuleType)
    if not (is_own_class or is_instance):
        check_attribute(name)
    return value


def _checked_lookup(lookup: Callable[..., object]) -> Callable[..., object]:
    def checked(*args: object) -> object:
        for name in args[-1:]:
            check_attribute(name)
        return lookup(*args)

    return checked


def snippet_builtins(channel: Channel, replacements: dict[str, Any]) -> ModuleType:
    """Return the snippets' own `builtins` module, with `replacements` among its names."""

    def stop_if_halted() -> None:
        if channel.halted:
            raise Halted

    def vars(*target: object) -> object:
        if not target:
            return sys._getframe(1).f_locals
        return _without_internals(target[0], _plain_vars(*target))

    def breakpoint(*args: object, **kwargs: object) -> NoReturn:
        raise Refusal("breakpoint() is not available. Use print().")

    # Python's own `exit` closes standard input, which later snippets may want to read.
    def exit(code: object = None) -> NoReturn:
        raise SystemExit(code)

    module = ModuleType("builtins")
    names = module.__dict__
    names |= builtins.__dict__ | evaluators(names) | replacements
    names |= {
        "vars": vars,
        "getattr": checked_getattr,
        "setattr": _checked(setattr),
        "delattr": _checked(delattr),
        "breakpoint": breakpoint,
        "exit": exit,
        "quit": exit,
        STOP_IF_HALTED: stop_if_halted,
        GETATTR: checked_getattr,
        "__dir__": lambda: {n for n in names if type(n) is str} - INSERTED_NAMES - {"__dir__"},
    }
    _mirror_changes(into=names)
    return module


def _mirror_changes(into: dict[str, Any]) -> None:
    """Let snippets see what a library sets in the real `builtins`, as `mock.patch` does."""
    originals, ours = dict(vars(builtins)), dict(into)

    class Builtins(ModuleType):
        def __setattr__(self, name: str, value: object) -> None:
            super().__setattr__(name, value)
            is_restored = name in originals and value is originals[name]
            into[name] = ours[name] if is_restored else value

        def __delattr__(self, name: str) -> None:
            super().__delattr__(name)
            into.pop(name, None)

    builtins.__class__ = Builtins


def _checked(access: Callable[..., None]) -> Callable[..., None]:
    @wraps(access)
    def checked(target: object, name: str, *value: object) -> None:
        check_attribute(name)
        access(target, name, *value)

    return checked


def _without_internals(target: object, attributes: Any) -> Any:
    if issubclass(type(target), type | ModuleType):
        return MappingProxyType(
            {k: v for k, v in attributes.items() if k not in INTERNAL_ATTRIBUTES}
        )
    return attributes
