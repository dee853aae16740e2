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

from orchestrator._model.deltas import ReplyDeltas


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
    # Some adapters take a connection that closes in the middle of a reply for the reply's end.
    has_ended = response.finish_reason or (response.provider_details or {}).get("finish_reason")
    is_cut_off = model.provider and response.state == "complete" and not has_ended
    return replace(response, state="incomplete") if is_cut_off else response


def _refuses_to_stream(error: Exception) -> bool:
    """OpenAI streams some models only to organisations that it has verified."""
    if isinstance(error, ModelHTTPError):
        return isinstance(error.body, dict) and error.body.get("param") == "stream"
    return True
