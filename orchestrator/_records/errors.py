"""The errors that this package raises."""

from orchestrator._records.approvals import AWAITING_APPROVAL, ApprovalRequest
from orchestrator._records.reason import Reason
from sandbox.embedding import extra_problem


class OrchestratorError(Exception):
    """The base of every error that this package raises."""


class ConfigError(OrchestratorError):
    """There is a mistake in a definition or a setting. The message names the fix."""


class StoreError(OrchestratorError):
    """The store cannot be read or written, or a conversation in it has another owner."""


class ConversationBusy(StoreError):
    """A conversation is in use, here or in another process. The store itself is working."""


class QueueFull(OrchestratorError):
    """`Chat.cast` was called when 100 messages were already waiting for that chat."""


class OutcomeError(OrchestratorError):
    """A cancel in the form of an exception. `unwrap()` raises it, and so does a refused `start`.

    Args:
        reason: Why there is no value. It is kept as the attribute `reason`.
    """

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason)
        self.reason = reason
        self.__cause__ = reason.cause


class BudgetExceeded(OutcomeError):
    """A budget with `on_exceeded="raise"` ran out."""


class InvalidResult(OutcomeError):
    """A contract with `on_invalid="raise"` got no valid result."""


class CancelCall(Exception):
    """Ends a call to an agent, whose caller then gets a `Cancel`. Users never see it."""

    def __init__(self, reason: Reason) -> None:
        self.reason = reason


class Paused(CancelCall):
    """Unwinds a call that waits for a person. All that it needs in order to resume is kept."""

    def __init__(self, pending: list[ApprovalRequest]) -> None:
        names = ", ".join(dict.fromkeys(request.tool for request in pending))
        message = f"The run is paused, and waits for a person: {names or 'another call'}."
        super().__init__(Reason(AWAITING_APPROVAL, message, pending=pending))
        self.pending = pending


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Raise a `ConfigError` if one of the modules is missing, or a library is too old."""
    if problem := extra_problem(extra, purpose, *modules):
        raise ConfigError(problem)
