"""What came of one snippet that an agent ran."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator._records.trace import Node
from sandbox import Image, Result

KILLS = ("timeout", "memory", "crashed")
"""The kinds of error with which a snippet loses its guest."""


@dataclass(frozen=True)
class ExecutedSnippet:
    result: Result
    node: Node
    finished: bool = False
    """Whether it called `finish`."""
    value: Any = None
    """What it gave to `finish`, or else its own value."""
    ran: bool = True
    """This is false if the agent's guard denied the snippet, or took all of its time."""
    images: Sequence[Image] = ()
    """Its sub-agents' images and then its own. Its node may have had no room for them."""
    described_value: Any = None
    """`value`, with a description in place of the bytes of each image."""
    earlier_parts: Sequence[Node] = ()
    """Its nodes in earlier traces, with what it had done before each pause or crash."""

    @property
    def was_killed(self) -> bool:
        error = self.result.error
        return self.ran and error is not None and error.kind in KILLS
