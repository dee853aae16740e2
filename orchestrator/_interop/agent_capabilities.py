"""The capabilities through which a pydantic-ai agent's run hands its work to our turn.

pydantic-ai ends its tasks with asyncio's `Task.cancel`, which passes through anyio's shields. So
all of our work that it calls and that has to wait goes through `in_own_task`.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from pydantic_ai import DeferredToolRequests, DeferredToolResults, RunContext
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.messages import ModelMessage, ModelResponse, ToolCallPart
from pydantic_ai.models import (
    CompletedStreamedResponse,
    Model,
    ModelRequestContext,
    ModelRequestParameters,
    StreamedResponse,
)
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from orchestrator._core.tree.cancellation import in_own_task
from orchestrator._interop.agent_approvals import CallApprovals


class AdaptedTurn(Protocol):
    """The turn that a pydantic-ai agent's run belongs to."""

    approvals: CallApprovals

    def begin_step(self, run: RunContext[Any]) -> None: ...

    async def request(
        self,
        model: Model,
        messages: list[ModelMessage],
        settings: ModelSettings | None,
        parameters: ModelRequestParameters,
    ) -> ModelResponse: ...

    async def call_tool(
        self, run: RunContext[Any], call: ToolCallPart, values: Any, handler: Any
    ) -> Any: ...

    async def resolve(
        self, run: RunContext[Any], requests: DeferredToolRequests
    ) -> DeferredToolResults: ...


class _ForwardingModel(WrapperModel):
    """Takes the place of whichever model the agent is about to ask."""

    def __init__(self, model: Model, turn: AdaptedTurn) -> None:
        super().__init__(model)
        self._turn = turn

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        request = partial(self._turn.request, self.wrapped, messages, model_settings)
        return await in_own_task(partial(request, model_request_parameters))

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncIterator[StreamedResponse]:
        """An agent that listens to its own events gets them once the response is whole."""
        response = await self.request(messages, model_settings, model_request_parameters)
        yield CompletedStreamedResponse(
            response, model_request_parameters=model_request_parameters, replay_events=True
        )


@dataclass
class Accounting(AbstractCapability[Any]):
    """Hands each step, request and tool call of the run to the turn."""

    turn: AdaptedTurn

    def get_ordering(self) -> CapabilityOrdering:
        # A wrapper of the agent's own may send a request by itself, and skip those inside it.
        return CapabilityOrdering(position="outermost")

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        self.turn.begin_step(ctx)
        return request_context

    def get_wrapper_model(self, model: Model) -> Model:
        return _ForwardingModel(model, self.turn)

    async def after_tool_validate(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: Any, args: Any
    ) -> Any:
        self.turn.approvals.note(ctx, call, args)
        return args

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: Any, args: Any, handler: Any
    ) -> Any:
        return await self.turn.call_tool(ctx, call, args, handler)


@dataclass
class Approvals(AbstractCapability[Any]):
    """Comes after the agent's own capabilities, so it gets only the calls that those leave."""

    turn: AdaptedTurn

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults:
        return await in_own_task(partial(self.turn.resolve, ctx, requests))
