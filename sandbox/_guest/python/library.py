"""The built-ins that snippets see."""

import builtins
import io
import sys
from collections.abc import Callable
from types import MappingProxyType, ModuleType
from typing import Any

from sandbox._guest.channel import Channel
from sandbox._guest.python.policy import (
    ATTRIBUTES_OF,
    INTERNAL_ATTRIBUTES,
    STOP_IF_HALTED,
    Refusal,
    internal_attribute_message,
)
from sandbox._wire.text import sendable

_NO_EVAL = "Write the code directly; json.loads and ast.literal_eval parse data."
_NO_EXIT = "Let the snippet reach its end instead."
WITHHELD = {
    "eval": _NO_EVAL,
    "exec": _NO_EVAL,
    "compile": _NO_EVAL,
    "open": "There are no files here; io.StringIO holds text in memory.",
    "input": "Nobody is at a keyboard.",
    "breakpoint": "Use print().",
    "exit": _NO_EXIT,
    "quit": _NO_EXIT,
}
_INTERACTIVE = ("copyright", "credits", "license", "help")


class Halted(BaseException):
    """Unwinds a snippet that the host has ended."""


class Output(io.TextIOBase):
    """Replaces standard output and standard error, and sends what is written to the host."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def write(self, text: str) -> int:
        self._channel.print(sendable(text).encode())
        return len(text)


def check_attribute(name: object) -> None:
    if name in INTERNAL_ATTRIBUTES:
        raise Refusal(internal_attribute_message(str(name)))


def checked_getattr(target: object, name: str, *default: object) -> Any:
    check_attribute(name)
    if name == "__dict__" and hasattr(target, name):
        return _attributes_of(target)
    return getattr(target, name, *default)


def snippet_builtins(channel: Channel, importer: Callable[..., object]) -> dict[str, Any]:
    def print(*values: object, file: Any = None, **options: Any) -> None:
        # Buffer the text, so that a call sends one message and not one per value and separator.
        text = io.StringIO()
        builtins.print(*values, file=text, **options)
        (sys.stdout if file is None else file).write(text.getvalue())

    def stop_if_halted() -> None:
        if channel.halted:
            raise Halted

    def vars(*target: object) -> object:
        return _attributes_of(*target) if target else sys._getframe(1).f_locals

    kept = {
        name: value
        for name, value in builtins.__dict__.items()
        if not name.startswith("_") and name not in WITHHELD and name not in _INTERACTIVE
    }
    return kept | {
        "print": print,
        "vars": vars,
        "getattr": checked_getattr,
        "setattr": _checked(setattr),
        "delattr": _checked(delattr),
        "__import__": importer,
        "__build_class__": builtins.__build_class__,
        STOP_IF_HALTED: stop_if_halted,
        ATTRIBUTES_OF: _attributes_of,
    }


def _checked(access: Callable[..., None]) -> Callable[..., None]:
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
