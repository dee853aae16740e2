"""The error for a value that does not fit its type."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sandbox._host.errors import SandboxError

PROBLEMS_SHOWN = 10
_STEP_LENGTH = 100


class Mismatch(SandboxError, ValueError):
    """A value does not fit its type.

    Args:
        problems: Ways in which it does not fit. The message shows the first ten.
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
            steps = (s[:_STEP_LENGTH] if isinstance(s, str | bytes) else s for s in self.location)
            return ".".join(str(step) for step in steps if step != "")

    def __init__(self, problems: list[Problem]) -> None:
        self.problems = problems
        shown = problems[:PROBLEMS_SHOWN]
        super().__init__("; ".join(f"{p.path}: {p.message}".removeprefix(": ") for p in shown))
