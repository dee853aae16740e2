"""How far a history has been compacted. This module does not load pydantic-ai."""

from dataclasses import dataclass
from typing import Any, TypeAlias

Position: TypeAlias = tuple[int, int]
"""The index of a message in a history, and the index of a part in that message."""


@dataclass(frozen=True)
class Compaction:
    """All that is needed to make the messages that are sent from those that are kept.

    The names of these fields are part of the stored format.
    """

    task: tuple[Position, ...] = ()
    """The parts of the latest task: the description of its inputs, if any, and then the task."""
    lasting: tuple[Position, ...] = ()
    """The first and the latest description of the inputs and files that every turn has."""
    summary: str = ""
    start: Position = (0, 0)
    """The summary stands for all that is before this."""
    kept: tuple[Position, ...] = ()
    """The parts before `start` that are sent all the same: `always_sent`, as it was then."""
    shortened: int = 0
    """The outputs in this many messages, counted from the first, are sent in short form."""
    clipped: tuple[int, int] = (0, 0)
    """A later message whose outputs did not fit, and how many characters of each are sent."""
    refused_tasks: tuple[Position, ...] = ()
    """The tasks that could not fit in the window. A note is sent in place of each."""
    model: str = ""
    """The model that the fields below were learnt from."""
    limit: int | None = None
    """How many tokens a prompt may have, if the provider has refused a longer one."""
    scale: float = 1
    """How many tokens the provider counts for each one that is estimated here."""
    reasoning_counted: float = 1
    """The share of earlier responses' hidden reasoning that the provider counts as input."""

    @property
    def always_sent(self) -> list[Position]:
        return sorted({*self.lasting, *self.task})

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Compaction":
        return cls(**{name: _with_tuples(value) for name, value in fields.items()})


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
