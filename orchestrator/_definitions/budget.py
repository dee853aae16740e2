from collections.abc import Mapping
from typing import Literal

from pydantic import field_validator

from orchestrator._definitions.settings import Amount, Count, Seconds, Settings

_RATES = {"input", "output", "cache_read", "cache_write"}


class Budget(Settings):
    """Limits on delegation, for one turn of the caller."""

    max_calls: Count | None = None
    """The caller's own calls. Each message to a long-lived sub-agent is one."""
    max_tokens: Count | None = None
    """Input and output, over all descendants."""
    max_cost: Amount | None = None
    """In US dollars, over all descendants."""
    max_duration: Amount | None = None
    """The sum of the calls' wall time, in seconds."""
    timeout: Seconds | None = None
    """For each call."""
    rates: Mapping[str, Amount] | None = None
    """Dollars per million `input` and `output` tokens, and optionally `cache_read` and
    `cache_write`, for the requests made under this budget."""
    on_exceeded: Literal["cancel", "raise"] = "cancel"
    """`"raise"` ends the whole run with `BudgetExceeded`."""

    @field_validator("rates")
    @classmethod
    def _check_rates(cls, rates: Mapping[str, float] | None) -> Mapping[str, float] | None:
        if rates is not None and not {"input", "output"} <= rates.keys() <= _RATES:
            raise ValueError("give input and output, and optionally cache_read and cache_write")
        return rates


class RateLimit(Settings):
    """Limits over a rolling window, for all runs with this key in an `Orchestrator` or a store."""

    key: str | int = "default"
    window: Seconds = 60
    max_agents: Count | None = None
    """Agents started in the window, the root included."""
    max_running_agents: Count | None = None
    """Agents alive at once. A long-lived one counts from its start until it stops."""
    max_tokens: Count | None = None
    max_evals: Count | None = None
    """Snippets run in the window."""
