from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NoReturn, TypeAlias

from orchestrator._definitions.errors import OutcomeError
from orchestrator._definitions.reason import Reason
from orchestrator._definitions.trace import Node
from orchestrator._definitions.usage import NOTHING, Usage


@dataclass(frozen=True, kw_only=True)
class _Record:
    trace: Node | None = field(default=None, repr=False, compare=False)

    @property
    def usage(self) -> Usage:
        """What this agent and all its descendants spent."""
        return self.trace.usage if self.trace else NOTHING

    @property
    def output(self) -> str:
        """What this agent's own snippets printed."""
        return "".join(node.output for node in self.trace.children) if self.trace else ""

    def _repr_html_(self) -> str | None:
        from orchestrator._display.html import fragment

        return fragment(self.trace) if self.trace else None


@dataclass(frozen=True)
class Ok(_Record):
    """The agent gave a value."""

    value: Any
    ok: ClassVar[Literal[True]] = True
    reason: ClassVar[None] = None

    def unwrap(self) -> Any:
        return self.value


@dataclass(frozen=True)
class Cancel(_Record):
    """The agent gave no value. A cancel is falsy."""

    reason: Reason
    ok: ClassVar[Literal[False]] = False
    value: ClassVar[None] = None

    def unwrap(self) -> NoReturn:
        raise OutcomeError(self.reason)

    def __bool__(self) -> bool:
        return False


Outcome: TypeAlias = Ok | Cancel
