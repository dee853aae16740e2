"""Makes one request as a stream, if the model can stream."""

from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import replace

from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from orchestrator._model.providers.client import is_measured
from orchestrator._model.replies.deltas import ReplyDeltas


def can_stream(model: Model) -> bool:
    """Say whether a stream would do what the model's `request` does.

    A user's wrapper or subclass that overrides only `request` may filter or cache there, and a
    stream would go around that.
    """
    nearest = next(
        vars(kind) for kind in type(model).__mro__ if {"request", "request_stream"} & {*vars(kind)}
    )
    if "request_stream" not in nearest:
        return False
    if isinstance(model, WrapperModel):
        return can_stream(model.wrapped)
    return not isinstance(model, FunctionModel) or model.stream_function is not None


async def request_streamed(
    model: Model,
    messages: list[ModelMessage],
    settings: ModelSettings | None,
    parameters: ModelRequestParameters,
    deltas: ReplyDeltas,
    on_broken_off: Callable[[ModelResponse], None],
) -> ModelResponse:
    """Return the whole response. If the stream breaks off, `on_broken_off` gets what had come."""
    async with AsyncExitStack() as stack:
        try:
            opening = model.request_stream(messages, settings, parameters)
            stream = await stack.enter_async_context(opening)
        except (NotImplementedError, ModelHTTPError) as error:
            if not _refuses_to_stream(error):
                raise
            return await model.request(messages, settings, parameters)
        try:
            async for event in stream:
                deltas.add(event)
        except BaseException:
            on_broken_off(stream.get())
            raise
    response = stream.get()
    is_cut_off = model.provider and response.state == "complete" and not _has_its_end(response)
    return replace(response, state="incomplete") if is_cut_off else response


def _has_its_end(response: ModelResponse) -> bool:
    """Say whether the provider ended the reply, and did not just close the connection.

    Some adapters make up a finish reason. A server that sends none does send its usage at the end.
    """
    from_the_provider = (response.provider_details or {}).get("finish_reason")
    return bool(from_the_provider or (response.finish_reason and is_measured(response)))


def _refuses_to_stream(error: Exception) -> bool:
    """OpenAI streams some models only to organisations that it has verified."""
    if isinstance(error, ModelHTTPError):
        return isinstance(error.body, dict) and error.body.get("param") == "stream"
    return True
