"""Error wording that both interpreters share, written to tell the reader what to try next."""

import difflib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from sandbox._wire import bounds
from sandbox._wire.messages import Failure, Interface
from sandbox._wire.text import cut, sendable

NESTED_TOO_DEEPLY = "the code is nested too deeply: split it into simpler statements"
_STACK_ENDS = 5
_MEMBERS_SHOWN = 20


class StackEntry(NamedTuple):
    line: int
    function: str
    """The name of the function, or an empty string at a snippet's top level."""
    source: str
    """The code that has the line: `snippet` and its number, `setup`, `module` and its name, or
    `file` and its path."""


def failure(kind: str, message: str, stack: list[StackEntry], running: str) -> Failure:
    """Describe an error, given the stack entries that are in snippets, innermost first.

    `running` is the source of the run. It is empty in a call, for which any snippet is current.
    """
    places, current = [], []
    for line, function, source in stack:
        place, is_snippet = f"  line {line}", source.startswith("snippet")
        if source == running or (is_snippet and not running):
            current.append(line)
        else:
            place += " of an earlier snippet" if is_snippet else f" of the {source}"
        places.append(f"{place}, in {function}" if function else place)
    if len(places) > 2 * _STACK_ENDS:
        places[_STACK_ENDS:-_STACK_ENDS] = ["  ..."]
    message = clipped(message)
    if len(stack) > 1 or (stack and not current and not stack[0].source.startswith("snippet")):
        message = sendable("\n".join([message, "Stack, innermost first:", *places]))
    innermost = current[0] if current else None
    return Failure("refused" if kind == "refused" else "runtime", message, innermost)


def clipped(message: str) -> str:
    return sendable(cut(message, bounds.MESSAGE_LENGTH))


def nearest(name: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the known name closest to `name`, or "" if none is close.

    Only the last part of a dotted name is compared, so `find` matches `Orders.find`. If several
    known names have the same last part, the last of them is suggested.
    """
    by_spelling = {option.rpartition(".")[2].lower(): option for option in known}
    matches = difflib.get_close_matches(name.lower()[:100], by_spelling, n=1, cutoff=0.7)
    return f" Did you mean '{by_spelling[matches[0]]}'?" if matches else ""


def undefined(name: str, known: Iterable[str], interface: Interface) -> str:
    suggestion = nearest(name, [*known, *interface.namespaces, *interface.functions])
    return f"'{name}' is not defined.{suggestion} {interface.hint}".rstrip()


def outdated(files: Mapping[str, str], verb: str) -> str:
    """Word a line of output on variables, given the file of each, which has to be loaded again."""
    if not files:
        return ""
    listed = [f"{name} ({file})" for name, file in sorted(files.items())]
    more = ", and more" if len(listed) > _MEMBERS_SHOWN else ""
    return (
        "Note: these variables still hold what was loaded before a file changed: "
        f"{', '.join(listed[:_MEMBERS_SHOWN])}{more}. To use the new code, {verb} it and set "
        "them again.\n"
    )


def no_function(name: str, known: Iterable[str]) -> str:
    return f"there is no function named '{name}' to call.{nearest(name.rpartition('.')[2], known)}"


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
