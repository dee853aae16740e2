"""Rates that the program gives for models, and the arithmetic of a cost."""

import re
from collections.abc import Iterable, Mapping

from orchestrator._records.errors import ConfigError
from orchestrator._spec.declarations.budget import Budget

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
    """Set the price of some models, for this whole process. Rates are dollars per million tokens.

        register_rates("my-llama", input=0.2, output=0.6)

    These rates come before the published prices, and after the `rates` of a `Budget`.

    Args:
        model: The start of the models' names, or a pattern that matches them. If several match a
            name, the longest match wins.
        input: The rate for input tokens.
        output: The rate for output tokens.
        cache_read: The rate for tokens that are read from the cache. The default is `input`.
        cache_write: The rate for tokens that are written to the cache. The default is `input`.

    Raises:
        ConfigError: The model is neither text nor a pattern, or a rate is not a number from 0 up.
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
    """Work out a cost. `input` includes the cached tokens, which may have rates of their own."""
    return (
        max(input - cache_read - cache_write, 0) * rates["input"]
        + cache_read * rates.get("cache_read", rates["input"])
        + cache_write * rates.get("cache_write", rates["input"])
        + output * rates["output"]
    ) / 1e6
