"""What a request to a model costs: by the rates that the program gives, or the published ones."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from orchestrator._records.errors import ConfigError
from orchestrator._spec.declarations.budget import Budget

if TYPE_CHECKING:  # pydantic-ai takes over a second to import, and scripts have no use for it
    from pydantic_ai.messages import ModelResponse
    from pydantic_ai.models import Model
    from pydantic_ai.usage import RequestUsage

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


class ModelPrices:
    """The price of one model. Each model inside a `FallbackModel` has its own."""

    def __init__(self, model: "Model", name: str | None) -> None:
        self._model = model
        self._name = name or f"{model.system}:{model.model_name}"
        self._known_to_be_priced = False
        self._unpriced: set[tuple[str | None, ...]] = set()

    def cost(
        self, tokens: "RequestUsage", response: "ModelResponse | None", rates: Rates | None = None
    ) -> float | None:
        """Return the cost in dollars, or `None` if it is unknown.

        A budget's `rates` come first, then registered rates, then the cost that the provider
        reported, and last the published price. Rates cover only tokens, so the published fees for
        web searches are added to them.
        """
        names = [self._name, self._model.model_name, response.model_name if response else None]
        if rates := rates or registered_rates(filter(None, names)):
            from pydantic_ai.usage import RequestUsage

            cached = (tokens.cache_read_tokens, tokens.cache_write_tokens)
            searches = getattr(tokens, "web_searches", 0)
            fees = searches and self._published(RequestUsage(web_searches=searches), response)
            return cost_at(rates, tokens.input_tokens, tokens.output_tokens, *cached) + (fees or 0)
        if tokens.cost is not None:
            return float(tokens.cost)
        return self._published(tokens, response)

    def _published(self, tokens: "RequestUsage", response: "ModelResponse | None") -> float | None:
        from pydantic_ai.messages import ModelResponse

        # The name in the response is the more exact, but a proxy may give one that nobody lists.
        asked = (self._model.system, None, self._model.model_name)
        answered = response and (response.provider_name, response.provider_url, response.model_name)
        for key in (answered, asked):
            if key and key not in self._unpriced:
                if response and key is answered:
                    candidate = replace(response, usage=tokens)
                else:
                    candidate = ModelResponse(
                        [], usage=tokens, provider_name=key[0], model_name=key[2]
                    )
                try:
                    return float(candidate.cost().total_price)
                except LookupError:
                    self._unpriced.add(key)  # failing to find a price is slow
                except ValueError:
                    continue
        return None

    def require(self, agent: str) -> None:
        """Raise `ConfigError` if the model has no price, since a `max_cost` could not hold."""
        from pydantic_ai.usage import RequestUsage

        if not self._known_to_be_priced and self.cost(RequestUsage(input_tokens=1), None) is None:
            raise ConfigError(
                f"max_cost cannot hold over {agent}, because its model '{self._name}' has no known "
                "price: give the budget rates={'input': ..., 'output': ...}, or call "
                "register_rates()"
            )
        self._known_to_be_priced = True
