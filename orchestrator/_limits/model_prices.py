"""Finds what a request to a model costs. Importing this loads pydantic-ai."""

from dataclasses import replace

from pydantic_ai.messages import ModelResponse
from pydantic_ai.models import Model
from pydantic_ai.usage import RequestUsage

from orchestrator._limits.prices import Rates, cost_at, registered_rates
from orchestrator._records.errors import ConfigError


class ModelPrices:
    """The price of one model. Each model inside a `FallbackModel` has its own."""

    def __init__(self, model: Model, name: str | None) -> None:
        self._model = model
        self._name = name or f"{model.system}:{model.model_name}"
        self._known_to_be_priced = False
        self._unpriced: set[tuple[str | None, ...]] = set()

    def cost(
        self, tokens: RequestUsage, response: ModelResponse | None, rates: Rates | None = None
    ) -> float | None:
        """Return the cost in dollars, or `None` if it is unknown.

        A budget's `rates` come first, then registered rates, then the cost that the provider
        reported, and last the published price.
        """
        names = [self._name, self._model.model_name, response.model_name if response else None]
        if rates := rates or registered_rates(filter(None, names)):
            cached = (tokens.cache_read_tokens, tokens.cache_write_tokens)
            return cost_at(rates, tokens.input_tokens, tokens.output_tokens, *cached)
        if tokens.cost is not None:
            return float(tokens.cost)
        # The name in the response is the more exact, but a proxy may give one that nobody lists.
        answered = response and replace(response, usage=tokens)
        asked = ModelResponse(
            [], usage=tokens, model_name=self._model.model_name, provider_name=self._model.system
        )
        for candidate in filter(None, (answered, asked)):
            key = (candidate.provider_name, candidate.provider_url, candidate.model_name)
            if key not in self._unpriced:
                try:
                    return float(candidate.cost().total_price)
                except LookupError:
                    self._unpriced.add(key)  # failing to find a price is slow
                except ValueError:
                    continue
        return None

    def require(self, agent: str) -> None:
        """Raise `ConfigError` if the model has no price, since a `max_cost` could not hold."""
        if not self._known_to_be_priced and self.cost(RequestUsage(input_tokens=1), None) is None:
            raise ConfigError(
                f"max_cost cannot hold over {agent}, because its model '{self._name}' has no known "
                "price: give the budget rates={'input': ..., 'output': ...}, or call "
                "register_rates()"
            )
        self._known_to_be_priced = True
