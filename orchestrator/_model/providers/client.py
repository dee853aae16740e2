"""The connection to a model, and to each model inside it if it is a `FallbackModel`."""

import functools
import os
import weakref
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace
from typing import Any

from pydantic_ai.messages import (
    ModelMessage,
    ModelResponse,
    ModelResponsePart,
    NativeToolCallPart,
    TextPart,
    ThinkingPart,
)
from pydantic_ai.models import Model, ModelRequestParameters, infer_model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.profiles import DEFAULT_THINKING_TAGS
from pydantic_ai.usage import RequestUsage

from orchestrator._model.history.token_estimates import (
    content_of,
    tokens_in,
    tokens_in_parameters,
    tokens_in_text,
)
from orchestrator._model.pydantic_ai_internals import own_http_client, refresh_http_client
from orchestrator._records.errors import ConfigError, require_extra
from orchestrator._records.text import as_text

_EXTRAS = ("openai", "anthropic", "google")
_ADAPTERS_THAT_SPLIT_THOUGHTS = {"OpenAIChatModel", "GroqModel", "HuggingFaceModel"}
_first_users: dict[int, int] = {}
"""Maps the `id` of each provider's client to the id of the process that first used it."""


class ModelClient:
    def __init__(self, model: str | Model) -> None:
        self.name = model if isinstance(model, str) else None
        """The name that the model was given by, or `None` if it is the user's own object."""
        self.model = _connect(model) if isinstance(model, str) else model

    @property
    def caches_only_if_asked(self) -> bool:
        profiles: list[Any] = [member.profile for member in members_of(self.model)]
        return any(
            each.get("supports_cache") and not each.get("openai_supports_prompt_cache_breakpoints")
            for each in profiles
        )

    @property
    def can_be_forced(self) -> bool:
        """Whether a request may name the one tool that the model has to call."""
        members = members_of(self.model)
        return all(each.profile.get("supports_forced_tool_choice", True) for each in members)

    def reconnect_if_loop_has_ended(self) -> None:
        """Replace connections that were opened on an event loop that has ended since."""
        refresh_http_client(self.model)

    def refuse_inherited_connections(self) -> None:
        """Raise `ConfigError` if a request could go over a connection of the parent process."""
        for provider in filter(None, (member.provider for member in members_of(self.model))):
            client = own_http_client(provider) or provider
            if id(client) not in _first_users:
                _first_users[id(client)] = os.getpid()
                weakref.finalize(client, _first_users.pop, id(client), None)
            if _first_users[id(client)] != os.getpid():
                raise ConfigError(
                    f"the model '{self.model.model_name}' was used before the process forked, so "
                    "its connections belong to the parent process. Give the model by its name, or "
                    "make the Model object and its provider after the fork."
                )

    async def close(self) -> None:
        if self.name:
            async with self.model:  # leaving this block closes the provider's client
                pass


def members_of(model: Model) -> Iterator[Model]:
    """Yield each model that may get a request for `model`. Without fallbacks, that is itself."""
    if isinstance(inner := unwrapped(model), FallbackModel):
        for each in inner.models:
            yield from members_of(each)
    else:
        yield model


def wrap_members(model: Model, wrap: Callable[[Model], Model]) -> Model:
    """Return a model that acts as `model` does, but with `wrap` applied to each of its members."""
    if isinstance(model, FallbackModel):
        return _view(model, "models", [wrap_members(each, wrap) for each in model.models])
    if isinstance(model, WrapperModel) and isinstance(unwrapped(model), FallbackModel):
        return _view(model, "wrapped", wrap_members(model.wrapped, wrap))
    return wrap(model)


def unwrapped(model: Model) -> Model:
    while isinstance(model, WrapperModel):
        model = model.wrapped
    return model


def is_one_of(adapters: set[str], model: Model) -> bool:
    """Adapters are given by the names of their classes, because importing one needs its SDK."""
    return any(kind.__name__ in adapters for kind in type(unwrapped(model)).__mro__)


def _view(model: Model, attribute: str, value: object) -> Model:
    """Make an object that differs from `model` in one attribute, and shares all the others.

    The user's model must not be changed, since other runs use it. A copy would not do either,
    because whatever a user's wrapper counts or remembers would be lost with the copy.
    """
    view: Model = object.__new__(_with_slot(type(model), attribute))
    view.__dict__ = model.__dict__
    setattr(view, attribute, value)
    return view


@functools.cache
def _with_slot(kind: type, attribute: str) -> type:
    return type(kind.__name__, (kind,), {"__slots__": [attribute]})


def with_mentioned_tags(response: ModelResponse, model: Model) -> ModelResponse:
    """Put back the `<think>` tags that an adapter took out of the middle of a reply's text.

    Some adapters make a thought of whatever follows such a tag, even if it is only mentioned.
    """
    if len(response.parts) < 2 or not is_one_of(_ADAPTERS_THAT_SPLIT_THOUGHTS, model):
        return response
    opening, closing = model.profile.get("thinking_tags", DEFAULT_THINKING_TAGS)
    parts: list[ModelResponsePart] = []
    has_text = False
    for before, part in zip([None, *response.parts], response.parts, strict=False):
        if has_text and isinstance(part, ThinkingPart) and part.id == "content":
            parts.append(TextPart(f"{opening}{part.content}{closing}"))
        elif isinstance(before, TextPart) and isinstance(part, TextPart):  # a tag was left open
            parts.append(replace(part, content=f"{opening}{part.content}"))
        else:
            parts.append(part)
        has_text = has_text or (isinstance(part, TextPart) and bool(part.content.strip()))
    return replace(response, parts=parts)


def is_measured(response: ModelResponse) -> bool:
    """Say whether a response reports all its tokens. Some servers report zeros in place of none."""
    usage = response.usage
    has_counts = bool(usage.total_tokens or any(usage.details.values()))
    return has_counts and not usage.unmeasured_requests and response.state != "incomplete"


def estimate_tokens(
    messages: list[ModelMessage], parameters: ModelRequestParameters, response: ModelResponse | None
) -> RequestUsage:
    """Guess the usage that the provider did not report. A stream reports its input first."""
    tokens = copy(response.usage) if response else RequestUsage()
    tokens.unmeasured_requests = 0
    tokens.input_tokens = tokens.input_tokens or tokens_in(messages) + tokens_in_parameters(
        parameters
    )
    if response:
        tokens.output_tokens = max(tokens.output_tokens, tokens_in_text(text_of(response)))
        calls = (part for part in response.parts if isinstance(part, NativeToolCallPart))
        if searches := sum(call.tool_name == "web_search" for call in calls):
            vars(tokens)["web_searches"] = max(searches, getattr(tokens, "web_searches", 0))
    return tokens


def _connect(name: str) -> Model:
    if extra := next((extra for extra in _EXTRAS if name.startswith(extra)), None):
        require_extra(extra, f"the model '{name}'")
    try:
        return infer_model(name)
    except ImportError as error:
        extra = next((extra for extra in _EXTRAS if extra in str(error).lower()), None)
        fix = f'Install this package with its "{extra}" extra.' if extra else str(error)
        raise ConfigError(f"the model '{name}' needs a library that is missing. {fix}") from error
    except Exception as error:  # each provider's SDK has its own class for a missing key
        form = "" if ":" in name else ' Write it as "provider:name", such as "openai:gpt-5.4".'
        raise ConfigError(f"the model '{name}' cannot be used: {error}{form}") from error


def text_of(message: ModelMessage) -> str:
    return "\n".join(as_text(content_of(part)) for part in message.parts)
