"""Makes one request as a stream, if the model can stream."""

import json
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace

from pydantic_ai import messages as ai
from pydantic_ai.direct import model_request_stream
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
    calls = _StreamedCalls()
    async with AsyncExitStack() as stack:
        try:
            opening = model_request_stream(
                model,
                messages,
                model_settings=settings,
                model_request_parameters=parameters,
                instrument=False,
            )
            stream = await stack.enter_async_context(opening)
        except (NotImplementedError, ModelHTTPError) as error:
            if not _refuses_to_stream(error):
                raise
            return await model.request(messages, settings, parameters)
        try:
            async for event in stream:
                deltas.add(event)
                calls.add(event)
        except BaseException:
            on_broken_off(stream.get())
            raise
    response = calls.separated_in(stream.get())
    is_cut_off = model.provider and response.state == "complete" and not _has_its_end(response)
    return replace(response, state="incomplete") if is_cut_off else response


@dataclass
class _Call:
    part: ai.ToolCallPart
    arguments: list[str]

    def ends_before(self, id: str, name: str, arguments: str) -> bool:
        """Say whether a piece that has a name is the beginning of another call."""
        has_other_id, so_far = id != self.part.tool_call_id, "".join(self.arguments).strip()
        if not so_far:  # it may be a call that takes no arguments
            return has_other_id and name != self.part.tool_name
        if not (
            so_far.endswith("}") and (has_other_id or arguments or name != self.part.tool_name)
        ):
            return False
        try:
            return isinstance(json.loads(so_far), dict)
        except (ValueError, RecursionError):  # a malformed call must not swallow the next one
            return has_other_id and arguments.lstrip()[:1] in ("", "{")


class _StreamedCalls:
    """Keeps apart the calls that a server streams under one index, which pydantic-ai joins.

    A name begins a call, unless it is only being repeated in the middle of that call's arguments.
    """

    def __init__(self) -> None:
        self._by_index: dict[int, list[_Call]] = {}
        self._joined: set[int] = set()

    def add(self, event: ai.ModelResponseStreamEvent) -> None:
        if isinstance(event, ai.PartStartEvent) and isinstance(part := event.part, ai.ToolCallPart):
            if not isinstance(part.args, dict):
                self._by_index[event.index] = [_Call(part, [part.args or ""])]
        elif isinstance(event, ai.PartDeltaEvent) and event.index in self._by_index:
            assert isinstance(event.delta, ai.ToolCallPartDelta)
            self._continue(event.index, event.delta)

    def _continue(self, index: int, delta: ai.ToolCallPartDelta) -> None:
        calls, text = self._by_index[index], str(delta.args_delta or "")
        if name := delta.tool_name_delta:
            latest = calls[-1].part
            id = delta.tool_call_id or latest.tool_call_id
            if calls[-1].ends_before(id, name, text):
                part = ai.ToolCallPart(name, None, id, provider_name=delta.provider_name)
                calls.append(_Call(replace(part, provider_details=delta.provider_details), []))
            elif name != latest.tool_name:  # the name itself comes in pieces
                calls[-1].part = replace(latest, tool_name=latest.tool_name + name)
            self._joined.add(index)
        calls[-1].arguments.append(text)

    def separated_in(self, response: ModelResponse) -> ModelResponse:
        parts: list[ai.ModelResponsePart] = []
        for index, part in enumerate(response.parts):
            if index in self._joined:
                calls = self._by_index[index]
                parts += [replace(each.part, args="".join(each.arguments)) for each in calls]
            else:
                parts.append(part)
        return replace(response, parts=parts)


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
