from dataclasses import dataclass, field, fields
from typing import Any, Self

from orchestrator._records.approvals import ApprovalRequest
from sandbox.embedding import without_url_secrets


@dataclass(frozen=True, repr=False)
class Reason:
    """Why an agent gave no value. The fields that do not apply to `error` are `None`."""

    error: str
    """A short code, such as `timeout` or `budget_exceeded`."""
    message: str
    """What happened, in words that are meant for a model."""
    limit: str | None = None
    """The name of the limit that was reached, such as `max_cost`."""
    allowed: float | None = None
    """The value of that limit."""
    used: float | None = None
    """How much of that limit had been used."""
    violations: list[str] | None = None
    """The rate limits that were reached."""
    missing: list[str] | None = None
    """The required fields that an invalid result lacked."""
    content: Any = None
    """The invalid result."""
    line: int | None = None
    """The line at which a script failed."""
    lost: list[str] | None = None
    """The variables that were lost when a script's process was killed."""
    cause: BaseException | None = field(default=None, compare=False)
    """The exception behind `model_error` or `failed`. Only the host sees it."""
    pending: list[ApprovalRequest] | None = None
    """The calls that wait for a person, with `awaiting_approval`."""

    @classmethod
    def raised(cls, error: str, what: str, cause: BaseException) -> Self:
        """Make the reason for an exception `cause`, with the code `error`, that says `what`."""
        return cls(
            error, f"{what}: {type(cause).__name__}: {without_url_secrets(str(cause))}", cause=cause
        )

    def as_dict(self) -> dict[str, Any]:
        """Return the fields that apply, as a snippet sees them."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {k: v for k, v in values.items() if v is not None and k != "cause"}

    def __str__(self) -> str:
        return f"{self.error}: {self.message}"

    def __repr__(self) -> str:
        return f"Reason({', '.join(f'{k}={v!r}' for k, v in self.as_dict().items())})"
