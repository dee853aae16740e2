import importlib.util

from orchestrator._definitions.reason import Reason


class OrchestratorError(Exception):
    """The base of every error that this package raises."""


class ConfigError(OrchestratorError):
    """A mistake in a definition or a setting. The message names the fix."""


class StoreError(OrchestratorError):
    """The store cannot be read or written, or a conversation in it has another owner."""


class OutcomeError(OrchestratorError):
    """A cancel, raised: by `unwrap()`, or by a `start` that was refused."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason)
        self.reason = reason
        self.__cause__ = reason.cause


class BudgetExceeded(OutcomeError):
    """A budget with `on_exceeded="raise"` ran out."""


class InvalidResult(OutcomeError):
    """A contract with `on_invalid="raise"` got no valid result."""


class Refusal(Exception):
    """Unwinds to the edge of the agent's turn, where it becomes a `Cancel`. Users never see it."""

    def __init__(self, reason: Reason) -> None:
        self.reason = reason


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    if not all(map(importlib.util.find_spec, modules)):
        raise ConfigError(
            f'{purpose} needs a library that is missing. Install this package\'s "{extra}" extra.'
        )
