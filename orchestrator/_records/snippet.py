"""What came of one snippet that an agent ran."""

from dataclasses import dataclass
from typing import Any

from orchestrator._records.trace import Node
from sandbox import Result


@dataclass(frozen=True)
class ExecutedSnippet:
    result: Result
    node: Node
    finished: bool
    """Whether it called `finish`."""
    value: Any
    """What it gave to `finish`, or else its own value."""

    @property
    def was_killed(self) -> bool:
        error = self.result.error
        return error is not None and error.kind in ("timeout", "memory", "crashed")
