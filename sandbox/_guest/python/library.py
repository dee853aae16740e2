"""The built-ins that snippets see."""

import builtins
import sys
from collections.abc import Callable
from functools import wraps
from types import MappingProxyType, ModuleType
from typing import Any, NoReturn

from sandbox._guest.channel import Channel
from sandbox._guest.python.evaluation import evaluators
from sandbox._guest.python.policy import (
    ATTRIBUTES_OF,
    INTERNAL_ATTRIBUTES,
    STOP_IF_HALTED,
    Refusal,
    internal_attribute_message,
)


class Halted(BaseException):
    """Unwinds a snippet that the host has ended."""


def check_attribute(name: object) -> None:
    if name in INTERNAL_ATTRIBUTES:
        raise Refusal(internal_attribute_message(str(name)))


@wraps(getattr)
def checked_getattr(target: object, name: str, *default: object) -> Any:
    check_attribute(name)
    if name == "__dict__" and hasattr(target, name):
        return _attributes_of(target)
    return getattr(target, name, *default)


def snippet_builtins(channel: Channel, replacements: dict[str, Any]) -> ModuleType:
    """Return the snippets' own `builtins` module, with `replacements` among its names."""

    def stop_if_halted() -> None:
        if channel.halted:
            raise Halted

    def vars(*target: object) -> object:
        return _attributes_of(*target) if target else sys._getframe(1).f_locals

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
        ATTRIBUTES_OF: _attributes_of,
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


def _attributes_of(target: Any) -> Any:
    attributes = target.__dict__
    if isinstance(target, type | ModuleType):
        return MappingProxyType(
            {k: v for k, v in attributes.items() if k not in INTERNAL_ATTRIBUTES}
        )
    return attributes
