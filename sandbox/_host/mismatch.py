"""`Mismatch`, and the repairs that can make a value fit although it was sent in another form."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from sandbox._host.errors import SandboxError
from sandbox._wire.values import to_plain

REMOVE = object()
"""As the `new` of a repair, it removes the entry from its map."""
_PROBLEMS_SHOWN = 10


class Mismatch(SandboxError, ValueError):
    """A value does not fit its type.

    Args:
        problems: Each way in which it does not fit. The message shows the first ten.
        repairs: Changes to the value that might make it fit, from `repair_for_container`.
    """

    class Problem(NamedTuple):
        """One way in which a value does not fit."""

        location: Sequence[Any]
        """The keys and indexes that lead to the part that is wrong."""
        message: str
        """What is wrong with that part."""
        missing: bool = False
        """Whether the problem is that a required field is absent."""

        @property
        def path(self) -> str:
            """The location as text, such as `items.0.name`."""
            return ".".join(str(step) for step in self.location if step != "")

    def __init__(self, problems: list[Problem], repairs: Iterable["Repair | None"] = ()) -> None:
        self.problems = problems
        self.repairs = [repair for repair in repairs if repair]
        shown = problems[:_PROBLEMS_SHOWN]
        super().__init__("; ".join(f"{p.path}: {p.message}".removeprefix(": ") for p in shown))

    @staticmethod
    def repair_for_container(location: Sequence[Any], found: Any, wanted: type) -> "Repair | None":
        """Propose a repair for a place where a list or a map was wanted, if there is one.

        Lua writes an empty map as it writes an empty list, and models often send a list or a map
        as JSON text.

        Args:
            location: The keys and indexes that lead to the place.
            found: What the value has there.
            wanted: `list` or `dict`.
        """
        if wanted is dict and isinstance(found, list) and not found:
            return Repair(location, found, {})
        if isinstance(found, str) and found.lstrip()[:1] == ("{" if wanted is dict else "["):
            with suppress(ValueError, RecursionError):
                return Repair(location, found, to_plain(json.loads(found)))
        return None


class Repair(NamedTuple):
    location: Sequence[Any]
    old: Any
    new: Any


def repaired(value: Any, repairs: list[Repair]) -> tuple[Any, bool]:
    """Make the repairs in place. Return the value, and whether any repair applied."""
    root, changed = [value], False
    for location, old, new in repairs:
        holder: Any = root
        key: Any = 0
        for step in location:
            inner = holder[key]
            if isinstance(inner, dict) and step not in inner:
                with suppress(ValueError):
                    step = int(step)  # a strict type is checked as JSON, whose keys are all text
            # A step that leads nowhere is the name of a union's branch.
            if step in (inner if isinstance(inner, dict) else _indexes(inner)):
                holder, key = inner, step
        if type(holder[key]) is not type(old) or holder[key] != old:
            continue
        if new is REMOVE:
            if not isinstance(holder, dict):
                continue
            del holder[key]
        else:
            holder[key] = new
        changed = True
    return root[0], changed


def _indexes(value: object) -> range:
    return range(len(value) if isinstance(value, list) else 0)
