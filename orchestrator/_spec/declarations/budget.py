from collections.abc import Mapping
from typing import Literal

from pydantic import ValidationInfo, field_validator

from orchestrator._spec.settings import Amount, Count, Seconds, Settings

_RATES = {"input", "output", "cache_read", "cache_write"}


class Budget(Settings):
    """Limits on calls to agents. A limit that is left out does not apply.

        orc.execute(Lead, "Go.", budget=Budget(max_cost=0.50, max_calls=20))

    As a keyword of a start, it covers the whole run. On an agent, a contract or `delegate_to`, it
    covers one turn of the caller.

    Raises:
        ConfigError: A field is unknown, or its value is not valid.
    """

    max_calls: Count | None = None
    """How many calls the caller itself may make. Each message to a long-lived sub-agent is one."""
    max_tokens: Count | None = None
    """How many input and output tokens all the descendants may use."""
    max_cost: Amount | None = None
    """How many US dollars all the descendants may spend."""
    max_duration: Amount | None = None
    """How many seconds of wall-clock time the calls may take, added together."""
    timeout: Seconds | None = None
    """How many seconds of wall-clock time each call may take."""
    rates: Mapping[str, Amount] | None = None
    """Dollars per million `input` and `output` tokens, and optionally `cache_read` and
    `cache_write`, for the requests made under this budget."""
    on_exceeded: Literal["cancel", "raise"] = "cancel"
    """`"cancel"` gives the caller a cancel. `"raise"` ends the whole run with `BudgetExceeded`."""

    @field_validator("rates")
    @classmethod
    def _check_rates(cls, rates: Mapping[str, float] | None) -> Mapping[str, float] | None:
        if rates is not None and not {"input", "output"} <= rates.keys() <= _RATES:
            raise ValueError("give input and output, and optionally cache_read and cache_write")
        return rates


class RateLimit(Settings):
    """Limits over a rolling window, shared by all runs with this key in an orchestrator or a store.

        orc.execute(Lead, "Go.", rate_limit=RateLimit(key=user_id, max_tokens=100_000))

    Work that would pass a limit is refused with the cancel `rate_limited`, or with
    `on_exceeded="wait"` it waits in a queue.

    `max_tokens` and `max_cost` are checked when an agent starts and before each request, so only
    requests that are in flight can exceed them. A resumed agent counts towards
    `max_running_agents`, never waits for it, and is not counted again towards `max_agents`.
    The agents of a process that has died do not count as running. A root agent waits to start for
    no longer than the `timeout` or `max_duration` of its run's budget.

    Raises:
        ConfigError: A field is unknown, or its value is not valid.
    """

    key: str | int = "default"
    """Runs that have the same key count together. It is often a user's id."""
    window: Seconds = 60
    """The length of the window, in seconds."""
    max_agents: Count | None = None
    """How many agents may start in the window, including the root."""
    max_running_agents: Count | None = None
    """How many agents may be alive at once. A long-lived one counts until it stops."""
    max_tokens: Count | None = None
    """How many input and output tokens may be used in the window."""
    max_evals: Count | None = None
    """How many snippets may run in the window."""
    max_requests: Count | None = None
    """How many requests may be sent to models in the window. Each retry is one."""
    on_exceeded: Literal["cancel", "wait"] = "cancel"
    """`"cancel"` refuses the work. `"wait"` holds it until there is room, and refuses it only if
    that would be after its deadline."""
    max_wait: Seconds | None = None
    """With `on_exceeded="wait"`, how many seconds a piece of work may wait before it is refused."""
    max_cost: Amount | None = None
    """How many US dollars may be spent in the window. Every model then needs a known price."""

    @field_validator("max_wait")
    @classmethod
    def _check_max_wait(cls, seconds: float | None, info: ValidationInfo) -> float | None:
        if seconds is not None and info.data.get("on_exceeded") != "wait":
            raise ValueError('nothing waits unless you also pass on_exceeded="wait"')
        return seconds
