"""Wording that both interpreters share. An error should leave its reader knowing what to try next."""

import difflib
from collections.abc import Iterable
from typing import NamedTuple

from sandbox._wire import bounds
from sandbox._wire.messages import Failure, Interface, sendable

NESTED_TOO_DEEPLY = "the code is nested too deeply: split it into simpler statements"
_STACK_ENDS = 5
_MEMBERS_SHOWN = 20


class StackEntry(NamedTuple):
    line: int
    function: str
    """Empty at a snippet's top level."""
    current: bool
    """False in a function that an earlier snippet defined."""

    def __str__(self) -> str:
        place = f"line {self.line}" + ("" if self.current else " of an earlier snippet")
        return f"{place}, in {self.function}" if self.function else place


def failure(kind: str, message: str, stack: list[StackEntry]) -> Failure:
    """Describe an error, given the snippet's own frames, innermost first."""
    message = clipped(message)
    if len(stack) > 1:
        lines = [f"  {frame}" for frame in stack]
        if len(lines) > 2 * _STACK_ENDS:
            lines[_STACK_ENDS:-_STACK_ENDS] = ["  ..."]
        message = "\n".join([message, "Stack, innermost first:", *lines])
    line = next((frame.line for frame in stack if frame.current), None)
    return Failure("refused" if kind == "refused" else "runtime", sendable(message), line)


def clipped(message: str) -> str:
    if len(message) > bounds.MESSAGE_LENGTH:
        message = message[: bounds.MESSAGE_LENGTH] + " [cut]"
    return sendable(message)


def nearest(name: str, known: Iterable[str]) -> str:
    """A " Did you mean ...?", or nothing. `find` also matches `Orders.find`; later ones win."""
    by_spelling = {option.rpartition(".")[2].lower(): option for option in known}
    matches = difflib.get_close_matches(name.lower()[:100], by_spelling, n=1, cutoff=0.7)
    return f" Did you mean '{by_spelling[matches[0]]}'?" if matches else ""


def undefined(name: str, known: Iterable[str], interface: Interface) -> str:
    suggestion = nearest(name, [*known, *interface.namespaces, *interface.functions])
    return f"'{name}' is not defined.{suggestion} {interface.hint}".rstrip()


def usage(namespace: str, interface: Interface) -> str:
    """Say how to use a namespace: in the host's words, or else by listing its functions."""
    if given := interface.namespaces[namespace]:
        return given
    members = [name for name in interface.functions if name.startswith(f"{namespace}.")]
    shown = ", ".join(members[:_MEMBERS_SHOWN]) or "no functions"
    return f"It has {shown}{', and more' if len(members) > _MEMBERS_SHOWN else ''}."


def needs_no_import(name: str, interface: Interface) -> str | None:
    if name in interface.functions or name in interface.namespaces:
        return f"'{name}' is already defined and needs no import: use it directly."
    return None
