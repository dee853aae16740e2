"""Prices that the program gives. They come before the published ones."""

import re
from collections.abc import Iterable, Mapping

from orchestrator._definitions.budget import Budget
from orchestrator._definitions.errors import ConfigError

Rates = Mapping[str, float]

_registered: dict[re.Pattern[str], Rates] = {}


def register_rates(
    model: str | re.Pattern[str],
    /,
    *,
    input: float,
    output: float,
    cache_read: float | None = None,
    cache_write: float | None = None,
) -> None:
    """Price the models whose name starts with `model`, or matches it, for this whole process.

    Rates are US dollars per million tokens. Of several matches, the longest wins.
    """
    if not isinstance(model, str | re.Pattern):
        raise ConfigError(f"register_rates takes a prefix or a compiled pattern, not {model!r}")
    rates = {"input": input, "output": output, "cache_read": cache_read, "cache_write": cache_write}
    checked = Budget(rates={name: rate for name, rate in rates.items() if rate is not None})
    pattern = re.compile(f"^{re.escape(model)}") if isinstance(model, str) else model
    _registered.pop(pattern, None)
    _registered[pattern] = checked.rates or {}


def registered_rates(names: Iterable[str]) -> Rates | None:
    matches = [
        (len(match[0]), order, rates)
        for name in names
        for order, (pattern, rates) in enumerate(_registered.items())
        if (match := pattern.search(name))
    ]
    return max(matches, key=lambda match: match[:2])[2] if matches else None


def cost_at(
    rates: Rates, input: int, output: int, cache_read: int = 0, cache_write: int = 0
) -> float:
    """`input` includes the cached tokens, which cost the same unless they have a rate."""
    return (
        (input - cache_read - cache_write) * rates["input"]
        + cache_read * rates.get("cache_read", rates["input"])
        + cache_write * rates.get("cache_write", rates["input"])
        + output * rates["output"]
    ) / 1e6
