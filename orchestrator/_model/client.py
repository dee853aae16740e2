"""Sends requests to one model, through pydantic-ai."""

from collections.abc import Mapping
from typing import Any, cast

from pydantic_ai.direct import model_request
from pydantic_ai.exceptions import ModelRequestTimeout, ModelTimeoutError, UnexpectedModelBehavior
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import Model, ModelRequestParameters, infer_model
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RequestUsage

from orchestrator._records.errors import ConfigError
from orchestrator._records.text import as_text

PERHAPS_BILLED = (ModelTimeoutError, ModelRequestTimeout, UnexpectedModelBehavior)
"""The errors after which the provider may bill a request, although it reported no usage."""
_CHARACTERS_PER_TOKEN = 4
_EXTRAS = ("openai", "anthropic", "google")


class ModelClient:
    def __init__(self, model: str | Model) -> None:
        self._owns_connection = isinstance(model, str)
        self.model = _connect(model) if isinstance(model, str) else model
        self.name = model if isinstance(model, str) else f"{model.system}:{model.model_name}"

    async def request(
        self,
        messages: list[ModelMessage],
        settings: Mapping[str, Any] | None,
        parameters: ModelRequestParameters,
    ) -> ModelResponse:
        return await model_request(
            self.model,
            messages,
            model_settings=cast(ModelSettings | None, settings and dict(settings)),
            model_request_parameters=parameters,
            instrument=False,
        )

    async def close(self) -> None:
        if self._owns_connection:
            async with self.model:  # leaving this block closes the provider's client
                pass


def estimate_tokens(
    messages: list[ModelMessage], parameters: ModelRequestParameters, response: ModelResponse | None
) -> RequestUsage:
    """Guess the tokens of a request for which the provider reported none."""
    texts = [getattr(messages[-1], "instructions", None) or "", *map(text_of, messages)]
    texts += [f"{t.description}{t.parameters_json_schema}" for t in parameters.tool_defs.values()]
    return RequestUsage(
        input_tokens=_tokens_in(sum(map(len, texts))),
        output_tokens=_tokens_in(len(text_of(response))) if response else 0,
    )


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


def _tokens_in(characters: int) -> int:
    return -(-characters // _CHARACTERS_PER_TOKEN)


def text_of(message: ModelMessage) -> str:
    return "\n".join(
        as_text(getattr(part, "content", None) or getattr(part, "args", None) or "")
        for part in message.parts
    )
