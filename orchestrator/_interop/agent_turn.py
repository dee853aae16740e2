"""One turn of a pydantic-ai agent: its own loop, under our budgets, trace, store and approvals.

pydantic-ai ends its tasks with asyncio's `Task.cancel`, which passes through anyio's shields. So
all of our work that it calls and that has to wait goes through `in_own_task`.
"""

import asyncio
import typing
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager, nullcontext
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

import anyio
from pydantic_ai import DeferredToolRequests, DeferredToolResults, RunContext, exceptions
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.messages import (
    ModelMessage,
    ModelResponse,
    ToolCallPart,
    ToolReturn,
)
from pydantic_ai.models import (
    CompletedStreamedResponse,
    Model,
    ModelRequestContext,
    ModelRequestParameters,
    StreamedResponse,
)
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RunUsage, UsageLimits

from orchestrator._core.conversation.turn_state import TurnState
from orchestrator._core.requests.history_processor import call_processor
from orchestrator._core.requests.model_pool import ModelPool
from orchestrator._core.requests.model_requests import MeteredModel, discard_last_reply
from orchestrator._core.tree.cancellation import in_own_task
from orchestrator._core.tree.scope import Scope
from orchestrator._interop.agent_approvals import CallApprovals
from orchestrator._interop.agent_history import (
    PydanticAIHistory,
    check_storable,
    size_of_messages,
)
from orchestrator._interop.agent_tools import MarkedTool
from orchestrator._interop.tools import charge
from orchestrator._limits.tree_limits import cancelling_if_refused
from orchestrator._model.providers.attempts import reason_for
from orchestrator._model.pydantic_ai_internals import abandon_threads_on_cancel
from orchestrator._records.approvals import AWAITING_APPROVAL
from orchestrator._records.errors import CancelCall, ConfigError, OrchestratorError
from orchestrator._records.reason import Reason
from orchestrator._records.text import as_json, as_text
from orchestrator._records.trace import PREVIEW_LENGTH
from orchestrator._spec.context import Context
from orchestrator._spec.declarations.tools import ToolHook
from orchestrator._spec.reading.agent_spec import AgentSpec
from orchestrator._spec.reading.pydantic_ai_agents import (
    CHOSEN_BY_CAPABILITY,
    DEPS,
    PydanticAIAgent,
)
from orchestrator._spec.validation.schema import INVALID_RESULT
from sandbox.embedding import in_slices

_CUT_SHORT = "The host stopped during this call. It may or may not have had effect."
_LEFT_OVER = (
    "That task ended before this call had a result. If the call needed approval and got none, it "
    "was not made. Otherwise it may have had effect. Do not go on with that task unless asked to."
)
_CODES = {
    exceptions.ContentFilterError: "model_refused",
    exceptions.OutputRetriesExceeded: INVALID_RESULT,
    exceptions.ToolRetriesExceeded: "reached_max_retries",
}


@dataclass(kw_only=True, eq=False)
class PydanticAITurn:
    spec: AgentSpec
    models: ModelPool
    hook: ToolHook | None
    prompt: Any
    """The task, or `None` if the turn resumes after a pause or a crash."""
    history: PydanticAIHistory
    scope: Scope
    state: TurnState
    save: Callable[[], Awaitable[None]]
    _run: RunContext[Any] | None = None
    """pydantic-ai's context at the latest step. Its `messages` are that run's own list."""
    _ending: Exception | None = None
    """What ends the turn, even if one of the agent's hooks catches it on its way."""
    _model: MeteredModel | None = None
    _model_errors: list[BaseException] = field(default_factory=list)
    _messages_counted: int = 0
    _tools_running: int = 0
    _usage_charged: RunUsage = field(default_factory=RunUsage)

    def __post_init__(self) -> None:
        self.approvals = CallApprovals(self.state, self.scope)

    async def run(self) -> Any:
        """Return the agent's output, or raise `CancelCall`."""
        resumption, earlier = self.scope.host_call.resumption, self.history.messages[:]
        try:
            with resumption.interruptible():
                return await self._output()
        finally:
            if resumption.is_open and resumption.is_withdrawn:
                self.history.messages = earlier  # without the results of calls that never began

    async def _output(self) -> Any:
        if anyio.get_cancelled_exc_class() is not asyncio.CancelledError:
            raise ConfigError(
                f"{self.spec.name} is a pydantic-ai agent, and those need asyncio. Under trio, use "
                "the orchestrator without `async with`, so that it runs on its background loop."
            )
        decisions = None
        if self.prompt is None:
            decisions = await self._resume()
        else:
            self.history.fail(self.history.unanswered.values(), _LEFT_OVER)
        self._messages_counted = len(self.history.messages)
        try:
            with self.scope.user_context() as context:
                output = await self._run_agent(context, decisions)
        except (Exception, SystemExit) as error:
            raise self._ending or CancelCall(self._reason_for(error)) from None
        finally:
            self._note_messages()
        if self._ending:
            raise self._ending
        if isinstance(output, DeferredToolRequests):
            raise self._cannot_defer([*output.calls, *output.approvals])
        return output

    async def _resume(self) -> DeferredToolResults | None:
        """Settle the calls that were open at a pause or a crash. None of them is made twice."""
        calls = self.history.unanswered
        waiting = {n: call for n, call in calls.items() if self.approvals.was_shown(n)}
        self.history.fail([call for n, call in calls.items() if n not in waiting], _CUT_SHORT)
        return await self.approvals.decide(waiting) if waiting else None

    async def _run_agent(self, context: Context, decisions: DeferredToolResults | None) -> Any:
        kind, config = cast(type[PydanticAIAgent], self.spec.agent), self.spec.config
        with self._ending_the_turn():
            deps = _deps(self.spec.name, kind.wrapped.deps_type, context)
            if config.model != CHOSEN_BY_CAPABILITY:
                self._model = self.models.model_for(self.spec)
        settings = cast(ModelSettings, dict(config.model_settings or {}))
        # A model that replaces the agent's own also drops the settings that were written for that.
        dropping: AbstractContextManager[None] = nullcontext()
        if kind.config.model is not None and config.model is not kind.config.model:
            dropping = kind.wrapped.override(model_settings=settings)
        # Otherwise a deadline would wait for a sync function, such as an output validator.
        with dropping, abandon_threads_on_cancel():
            result = await kind.wrapped.run(
                self.prompt,
                message_history=self.history.messages,
                deferred_tool_results=decisions,
                conversation_id=self.history.conversation_id,
                model=self._model.client.model if self._model else None,
                model_settings=settings,
                deps=deps,
                usage_limits=UsageLimits(request_limit=None),  # `begin_step` counts across pauses
                infer_name=False,
                capabilities=[_Accounting(self), _Approvals(self)],
            )
        self._run, self.history.messages = None, result.all_messages()[:]
        return result.output

    def begin_step(self, run: RunContext[Any]) -> None:
        self._run, progress, config = run, self.state.progress, self.spec.config
        is_set = "max_iterations" in config.model_fields_set
        limit = config.max_iterations if is_set else UsageLimits().request_limit
        if limit is not None and progress.iterations >= limit:
            message = f"The agent took all its {limit} steps (max_iterations) and gave no answer."
            with self._ending_the_turn():
                raise CancelCall(Reason("reached_max_iterations", message))
        progress.iterations += 1

    async def request(
        self,
        model: Model,
        messages: list[ModelMessage],
        settings: ModelSettings | None,
        parameters: ModelRequestParameters,
    ) -> ModelResponse:
        """Send a request along our path to a model."""
        is_known = self._model and self._model.client.model is model
        metered = self._model if self._model and is_known else self.models.metered(model)
        # pydantic-ai drops this id from requests that it merges, and `ScriptedModel` goes by it.
        last = replace(messages[-1], conversation_id=self.history.conversation_id)
        messages = [*messages[:-1], last]
        if any(isinstance(each, ModelResponse) and not each.tool_calls for each in messages[-2:-1]):
            discard_last_reply(self.scope)  # if that answer is this turn's, it has been rejected
        await self.approvals.end_step()
        await self._checkpoint()
        with self._ending_the_turn():
            if (processor := self.spec.config.history_processor) is not None:
                messages = await call_processor(processor, messages)
            try:
                tools = self.spec.config.native_tools
                return await metered.request(
                    messages, settings, parameters, self.scope, native_tools=tools
                )
            except CancelCall as cancel:
                if cancel.reason.error != "model_error" or not (cause := cancel.reason.cause):
                    raise
        # The agent gets the provider's own error, which a capability such as a fallback may handle.
        self._model_errors.append(cause)
        raise cause

    async def call_tool(
        self,
        run: RunContext[Any],
        call: ToolCallPart,
        values: dict[str, Any],
        handler: Callable[[dict[str, Any]], Awaitable[Any]],
    ) -> Any:
        self._run = run
        arguments = await in_own_task(partial(self.approvals.arguments_for, run, call, values))
        marked = MarkedTool(run, call, self.scope)
        await in_own_task(partial(marked.admit, arguments))
        await in_own_task(self._checkpoint)  # so that a crash cannot hide that it had begun
        shown = as_json([call.args_as_dict()], PREVIEW_LENGTH)
        with self.scope.child("tool", call.tool_name, shown, call=call.tool_call_id) as scope:
            with self._ending_the_turn():
                await self.approvals.begin(call, scope)
            try:
                with self._charging_nested_runs(run.usage, scope):
                    value = await marked.run(self.hook, arguments, handler, scope)
            except exceptions.ApprovalRequired as error:
                scope.node.fail(AWAITING_APPROVAL, "The tool asked for approval.")
                needs_approval = error
            except SystemExit as error:  # asyncio would leave the event loop
                raise RuntimeError(f"{call.tool_name} called exit({error.code!r})") from error
            else:
                if self.scope.run.checkpointer.is_durable:
                    check_storable(call, value)
                returned = value.return_value if isinstance(value, ToolReturn) else value
                scope.node.result = as_text(returned, PREVIEW_LENGTH)
                return value
        raise needs_approval

    async def resolve(
        self, run: RunContext[Any], requests: DeferredToolRequests
    ) -> DeferredToolResults:
        """Deal with the calls that the agent has deferred, and that none of its hooks answered."""
        self._run = run
        self._note_messages()
        ids = {call.tool_call_id for call in requests.approvals}
        calls = {n: call for n, call in self.history.unanswered.items() if call.tool_call_id in ids}
        with self._ending_the_turn():
            if requests.calls:
                raise self._cannot_defer(requests.calls)
            return await self.approvals.decide(calls)

    @contextmanager
    def _charging_nested_runs(self, usage: RunUsage, tool: Scope) -> Iterator[None]:
        """Charge what a tool adds to the run's usage, as `other.run(usage=ctx.usage)` does."""
        if not self._tools_running:
            self._usage_charged = copy(usage)
        self._tools_running += 1
        try:
            yield
        finally:
            self._tools_running -= 1
            spent, self._usage_charged = usage - self._usage_charged, copy(usage)
            if spent.requests > 0:
                with self._ending_the_turn(), tool.user_context() as context:
                    charge(spent, context)

    async def _checkpoint(self) -> None:
        """Count and save the messages so far. It comes before all that costs or has effects."""
        if self._ending:
            raise self._ending
        self._note_messages()
        self.state.progress.by_model = True
        messages = self.history.messages
        new, self._messages_counted = messages[self._messages_counted :], len(messages)
        with self._ending_the_turn():
            with cancelling_if_refused():
                self.scope.memory.take(await in_slices(size_of_messages, new))
            await self.save()

    def _note_messages(self) -> None:
        if self._run:
            self.history.messages = self._run.messages[:]

    @contextmanager
    def _ending_the_turn(self) -> Iterator[None]:
        try:
            yield
        except (CancelCall, OrchestratorError) as error:
            self._ending = self._ending or error
            raise

    def _reason_for(self, error: BaseException) -> Reason:
        if isinstance(error, Exception) and (
            error in self._model_errors or isinstance(error, exceptions.FallbackExceptionGroup)
        ):
            return reason_for(error)
        code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), "failed")
        return Reason.raised(code, f"{self.spec.name} failed", error)

    def _cannot_defer(self, calls: list[ToolCallPart]) -> CancelCall:
        names = ", ".join(dict.fromkeys(call.tool_name for call in calls))
        message = (
            f"{self.spec.name} deferred its call to {names}, for its caller to make, and a "
            "sub-agent's caller cannot. The agent needs a HandleDeferredToolCalls capability."
        )
        return CancelCall(Reason("failed", message))


def _deps(agent: str, deps_type: Any, context: Context) -> Any:
    if deps_type is Context:
        return context
    takes_none = {object, Any, None, type(None)}
    if DEPS in context or deps_type in takes_none or type(None) in typing.get_args(deps_type):
        return context.get(DEPS)
    raise ConfigError(
        f"{agent} has a deps_type, and its context has no '{DEPS}': start the run with "
        f"context={{'{DEPS}': ...}}, or give that to delegate_to({agent}, ...)"
    )


class _ForwardingModel(WrapperModel):
    """Takes the place of whichever model the agent is about to ask."""

    def __init__(self, model: Model, turn: PydanticAITurn) -> None:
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
class _Accounting(AbstractCapability[Any]):
    """Hands each step, request and tool call of the run to the turn."""

    turn: PydanticAITurn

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
class _Approvals(AbstractCapability[Any]):
    """Comes after the agent's own capabilities, so it gets only the calls that those leave."""

    turn: PydanticAITurn

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults:
        return await in_own_task(partial(self.turn.resolve, ctx, requests))
