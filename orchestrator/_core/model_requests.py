"""The one path to a model: each request is admitted, traced and charged here."""

from collections.abc import Mapping
from typing import Any

import anyio.lowlevel
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.usage import RequestUsage

from orchestrator._core.scope import Scope
from orchestrator._limits.model_prices import ModelPrices
from orchestrator._model.client import PERHAPS_BILLED, ModelClient, estimate_tokens, text_of
from orchestrator._records.errors import CancelCall
from orchestrator._records.reason import Reason
from orchestrator._records.text import as_text
from orchestrator._records.trace import PREVIEW_LENGTH
from orchestrator._records.usage import Usage


class MeteredModel:
    """A model's client, together with its prices."""

    def __init__(self, model: str | Model) -> None:
        self.client = ModelClient(model)
        self.prices = ModelPrices(self.client.model, self.client.name)

    async def request(
        self,
        messages: list[ModelMessage],
        settings: Mapping[str, Any] | None,
        parameters: ModelRequestParameters,
        turn: Scope,
    ) -> ModelResponse:
        if turn.cost_is_capped and not turn.rates:
            # Prices are checked when a run starts, but an `__init__` can set a model after that.
            self.prices.require(turn.node.name)
        await turn.admit_spending()
        # Past this point, a cancellation is charged as a request in flight.
        await anyio.lowlevel.checkpoint_if_cancelled()
        model, sent = self.client.model, as_text(text_of(messages[-1]), PREVIEW_LENGTH)
        with turn.child("model", model.model_name, sent, provider=model.system) as scope:
            try:
                response = await self.client.request(messages, settings, parameters)
            except BaseException as error:
                was_cancelled = not isinstance(error, Exception)
                if was_cancelled or isinstance(error, PERHAPS_BILLED):
                    self._charge(scope, estimate_tokens(messages, parameters, None), None)
                if was_cancelled:
                    raise
                raise CancelCall(Reason.raised("model_error", "The model failed", error)) from error
            if response.usage.unmeasured_requests:
                self._charge(scope, estimate_tokens(messages, parameters, response), None)
            else:
                self._charge(scope, response.usage, response)
            scope.node.result = as_text(text_of(response), PREVIEW_LENGTH)
        return response

    def _charge(self, scope: Scope, tokens: RequestUsage, source: ModelResponse | None) -> None:
        """Charge one request. `source` is the response that reported the tokens, if any did."""
        cost = self.prices.cost(tokens, source, scope.rates)
        scope.charge(Usage(1, tokens.input_tokens, tokens.output_tokens, cost, source is None))
