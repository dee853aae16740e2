from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

ErrorKind: TypeAlias = Literal["syntax", "refused", "runtime", "timeout", "memory", "crashed"]


@dataclass(frozen=True)
class SnippetError:
    """Why a snippet did not finish."""

    kind: ErrorKind
    message: str
    line: int | None = None
    """Where in the snippet, if that is known."""

    def __str__(self) -> str:
        return f"line {self.line}: {self.message}" if self.line else self.message


@dataclass(frozen=True)
class Result:
    """What came of one run."""

    value: Any = None
    """Lua's `return` or Python's last expression, as plain data."""
    output: str = ""
    """What the snippet printed, also if it was then killed."""
    error: SnippetError | None = None
    lost: list[str] = field(default_factory=list)
    """Variables that went with a killed process: functions, imports and oversized data."""
    assigned: list[str] = field(default_factory=list)
    """Variables that this run gave a new value."""
