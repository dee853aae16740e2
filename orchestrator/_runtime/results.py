"""Checking an agent's answer against what it must return."""

from typing import Any

from orchestrator._definitions.errors import Refusal
from orchestrator._definitions.reason import Reason
from orchestrator._definitions.schema import Schema
from sandbox._host.validation import Mismatch

INVALID = "invalid_result"


def checked(value: Any, returns: Schema | None) -> Any:
    """The value as its declared type, or a `Refusal`."""
    try:
        return returns.validate(value) if returns else value
    except Mismatch as mismatch:
        missing = [problem.path for problem in mismatch.problems if problem.missing]
        message = f"The result does not have the required shape: {mismatch}"
        raise Refusal(Reason(INVALID, message, missing=missing, content=value)) from None
