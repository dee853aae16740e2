"""One model: requests to it, and what they cost."""

from collections.abc import Mapping
from typing import Any, cast

import anyio.lowlevel
from pydantic_ai.direct import model_request
from pydantic_ai.exceptions import ModelRequestTimeout, ModelTimeoutError, UnexpectedModelBehavior
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import Model, ModelRequestParameters, infer_model
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RequestUsage

from orchestrator._definitions.errors import ConfigError, Refusal
from orchestrator._definitions.reason import Reason
from orchestrator._definitions.text import as_text
from orchestrator._definitions.usage import Usage
from orchestrator._delegating.frame import PREVIEW, Frame
from orchestrator._delegating.prices import cost_at, registered_rates

_CHARACTERS_PER_TOKEN = 4
_PERHAPS_BILLED = (ModelTimeoutError, ModelRequestTimeout, UnexpectedModelBehavior)
_EXTRAS = ("openai", "anthropic", "google")


class Backend:
    def __init__(self, model: str | Model) -> None:
        self._owned = isinstance(model, str)
        self._model = _connect(model) if isinstance(model, str) else model
        self.name = model if isinstance(model, str) else f"{model.system}:{model.model_name}"
        self._priced = False
        self._unpriced: set[tuple[str | None, ...]] = set()

    async def request(
        self,
        messages: list[ModelMessage],
        settings: Mapping[str, Any] | None,
        parameters: ModelRequestParameters,
        frame: Frame,
    ) -> ModelResponse:
        if frame.cost_is_capped and not frame.rates:
            self.require_price(frame.node.name)  # `__init__` can set what no earlier check saw
        await frame.admit_spending()
        # Past this point, a cancellation is charged as a request in flight.
        await anyio.lowlevel.checkpoint_if_cancelled()
        sent = as_text(_text_of(messages[-1]), PREVIEW)
        with frame.child(
            "model", self._model.model_name, sent, provider=self._model.system
        ) as inner:
            try:
                response = await model_request(
                    self._model,
                    messages,
                    model_settings=cast(ModelSettings | None, settings and dict(settings)),
                    model_request_parameters=parameters,
                    instrument=False,
                )
            except BaseException as error:
                if isinstance(error, _PERHAPS_BILLED) or not isinstance(error, Exception):
                    inner.charge(self._estimate(messages, parameters, None, inner))
                if not isinstance(error, Exception):
                    raise
                raise Refusal(Reason.raised("model_error", "The model failed", error)) from error
            if response.usage.unmeasured_requests:
                inner.charge(self._estimate(messages, parameters, response, inner))
            else:
                inner.charge(self._usage(response.usage, response, inner))
            inner.node.result = as_text(_text_of(response), PREVIEW)
        return response

    def require_price(self, agent: str) -> None:
        self._priced = self._priced or self._has_price()
        if not self._priced:
            raise ConfigError(
                f"max_cost cannot hold over {agent}, because its model '{self.name}' has no known "
                "price: give the budget rates={'input': ..., 'output': ...}, or call "
                "register_rates()"
            )

    def _has_price(self) -> bool:
        # A FallbackModel is billed as whichever of its models answers.
        if members := getattr(self._model, "models", None):
            return all(Backend(member)._has_price() for member in members)
        return self._listed_cost(RequestUsage(input_tokens=1), None) is not None

    async def close(self) -> None:
        if self._owned:
            async with self._model:  # leaving closes the provider's client
                pass

    def _estimate(
        self,
        messages: list[ModelMessage],
        parameters: ModelRequestParameters,
        response: ModelResponse | None,
        frame: Frame,
    ) -> Usage:
        texts = [getattr(messages[-1], "instructions", None) or "", *map(_text_of, messages)]
        texts += [
            f"{t.description}{t.parameters_json_schema}" for t in parameters.tool_defs.values()
        ]
        guess = RequestUsage(
            input_tokens=_tokens_in(sum(map(len, texts))),
            output_tokens=_tokens_in(len(_text_of(response))) if response else 0,
        )
        return self._usage(guess, None, frame, estimated=True)

    def _usage(
        self,
        tokens: RequestUsage,
        response: ModelResponse | None,
        frame: Frame,
        estimated: bool = False,
    ) -> Usage:
        rates = frame.rates
        cost = _cost_at(rates, tokens) if rates else self._listed_cost(tokens, response)
        return Usage(1, tokens.input_tokens, tokens.output_tokens, cost, estimated)

    def _listed_cost(self, tokens: RequestUsage, response: ModelResponse | None) -> float | None:
        names = [self.name, self._model.model_name, response.model_name if response else None]
        if rates := registered_rates(filter(None, names)):
            return _cost_at(rates, tokens)
        # The name that answered is the more exact, but a proxy may give one that nobody lists.
        asked = ModelResponse(
            [], usage=tokens, model_name=self._model.model_name, provider_name=self._model.system
        )
        for candidate in filter(None, (response, asked)):
            key = (candidate.provider_name, candidate.provider_url, candidate.model_name)
            if key not in self._unpriced:
                try:
                    return float(candidate.cost().total_price)
                except LookupError:
                    self._unpriced.add(key)  # failing to find a price is slow
                except ValueError:
                    continue
        return None


def _connect(name: str) -> Model:
    try:
        return infer_model(name)
    except ImportError as error:
        extra = next((extra for extra in _EXTRAS if extra in str(error).lower()), None)
        fix = f'Install this package with its "{extra}" extra.' if extra else str(error)
        raise ConfigError(f"the model '{name}' needs a library that is missing. {fix}") from error
    except Exception as error:  # each provider's SDK has its own class for a missing key
        form = "" if ":" in name else ' Write it as "provider:name", such as "openai:gpt-5.4".'
        raise ConfigError(f"the model '{name}' cannot be used: {error}{form}") from error


def _cost_at(rates: Mapping[str, float], tokens: RequestUsage) -> float:
    cached = (tokens.cache_read_tokens, tokens.cache_write_tokens)
    return cost_at(rates, tokens.input_tokens, tokens.output_tokens, *cached)


def _tokens_in(characters: int) -> int:
    return -(-characters // _CHARACTERS_PER_TOKEN)


def _text_of(message: ModelMessage) -> str:
    return "\n".join(
        as_text(getattr(part, "content", None) or getattr(part, "args", None) or "")
        for part in message.parts
    )
