"""The exceptions that a sandbox raises."""

from collections.abc import Sequence
from typing import Any, NamedTuple

PROBLEMS_SHOWN = 10
_STEP_LENGTH = 100


class SandboxError(Exception):
    """The sandbox cannot do its job: it is closed, or this machine cannot start or confine it.

    It is also raised for a blocking call where one is not allowed, such as `run_sync` on a sandbox
    that was opened with `async with`. A snippet's own failure is never raised: it is returned as
    the `error` of the `Result`.
    """


class SandboxUnavailable(SandboxError):
    """The sandbox cannot get a process at the moment, but a later try may succeed.

    The machine is short of file descriptors, processes or memory, or no process started in time.
    The snippet has not run, and the sandbox keeps its variables.
    """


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
        unexpected: bool = False
        """Whether the problem is that a field is not allowed."""

        @property
        def path(self) -> str:
            """The location as text, such as `items.0.name`."""
            steps = (s[:_STEP_LENGTH] if isinstance(s, str | bytes) else s for s in self.location)
            return ".".join(str(step) for step in steps if step != "")

    def __init__(self, problems: list[Problem]) -> None:
        self.problems = problems
        shown = problems[:PROBLEMS_SHOWN]
        super().__init__("; ".join(f"{p.path}: {p.message}".removeprefix(": ") for p in shown))


class GuestLost(Exception):
    """The guest died, or broke the protocol and must be killed."""


def violation(what: str) -> GuestLost:
    return GuestLost(f"the sandbox's process sent {what}, and was killed")


def check_seconds(name: str, seconds: float | None) -> None:
    if seconds is not None and not (type(seconds) in (int, float) and seconds > 0):
        raise ValueError(f"{name} must be seconds above 0, or None, not {seconds!r}")
