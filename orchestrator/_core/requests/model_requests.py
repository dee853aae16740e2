"""The one path to a model: each attempt at a request is admitted, traced and charged here."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, cast

import anyio.lowlevel
from pydantic_ai.direct import model_request
from pydantic_ai.messages import ModelMessage, ModelResponse, TextPart
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.settings import ModelSettings

from orchestrator._core.tree.scope import Scope
from orchestrator._limits.fair_semaphore import FairSemaphore
from orchestrator._limits.prices import ModelPrices
from orchestrator._limits.rate_queues import QueuedWork, RateRefusal
from orchestrator._limits.request_slots import SETTING, RequestSlots
from orchestrator._model.providers.attempts import (
    RequestAttempt,
    RetryingModel,
    may_be_billed,
    reason_for,
)
from orchestrator._model.providers.client import (
    ModelClient,
    estimate_tokens,
    is_measured,
    members_of,
    text_of,
    wrap_members,
)
from orchestrator._model.providers.native_tools import NativeTools, calls_in
from orchestrator._model.pydantic_ai_internals import with_framing_setting
from orchestrator._model.replies.deltas import ReplyDeltas
from orchestrator._records.errors import CancelCall
from orchestrator._records.events import DeltasDiscarded, ModelExchange
from orchestrator._records.text import as_text
from orchestrator._records.trace import PREVIEW_LENGTH, Usage, add_wait, recording_wait


class MeteredModel:
    """A model's client, together with the prices of all the models that may answer for it."""

    def __init__(self, model: str | Model, slots: RequestSlots) -> None:
        self.client = ModelClient(model)
        self._slots = slots
        self._prices: dict[int, ModelPrices] = {}

    def require_prices(self, agent: str) -> None:
        """Raise `ConfigError` if a model has no price, since a `max_cost` could not hold."""
        for member in members_of(self.client.model):
            self._prices_of(member).require(agent)

    def require_native_tools(self, entries: Sequence[Any], agent: str) -> None:
        """Raise `ConfigError` if a model lacks one of an agent's `native_tools`."""
        NativeTools(entries).require_support(self.client.model, agent)

    async def request(
        self,
        messages: list[ModelMessage],
        settings: Mapping[str, Any] | None,
        parameters: ModelRequestParameters,
        turn: Scope,
        *,
        streamed: bool = True,
        on_stop: Callable[[ModelResponse], object] | None = None,
        native_tools: Sequence[Any] = (),
    ) -> ModelResponse:
        """Return the model's response, or raise `CancelCall`.

        With `streamed=False` it gives no deltas, because the reply is not the agent's own words.
        If the request is cancelled, `on_stop` is given the words that listeners have had by then.
        """
        if turn.cost_is_capped and not turn.rates:
            # Prices are checked when a run starts, but an `__init__` can set a model after that.
            self.require_prices(turn.node.name)
        self.client.reconnect_if_loop_has_ended()
        self.client.refuse_inherited_connections()
        tools = NativeTools(native_tools)
        meter = _RequestMeter(
            turn,
            self._slots,
            self._prices_of,
            self.client.name,
            is_streamed=streamed and turn.is_streamed,
            is_recorded=streamed and turn.is_recorded,
            native_tools=tools,
        )
        model = wrap_members(self.client.model, lambda member: RetryingModel(member, meter))
        given = cast(ModelSettings | None, settings and dict(settings))
        try:
            parameters = with_framing_setting(tools.added_to(parameters, model), given)
            return await model_request(
                model,
                model.prepare_messages(messages, parameters),
                model_settings=given,
                model_request_parameters=parameters,
                instrument=False,
            )
        except anyio.get_cancelled_exc_class():
            if on_stop and (words := meter.words_so_far()).strip():
                on_stop(ModelResponse([TextPart(words)]))
            raise
        except Exception as error:
            meter.discard_deltas()
            failure = meter.refusal or CancelCall(reason_for(error))
        raise failure

    def _prices_of(self, member: Model) -> ModelPrices:
        if id(member) not in self._prices:  # a model cannot be hashed
            self._prices[id(member)] = ModelPrices(member, self.client.name)
        return self._prices[id(member)]


def discard_last_reply(turn: Scope) -> None:
    """Tell a stream's reader that the last reply does not count, unless something of it has run."""
    for latest in turn.node.children[-1:]:
        if latest.kind == "model":
            turn.emit(DeltasDiscarded(latest))


@dataclass
class _RequestMeter:
    """Accounts for the attempts at one request of a turn."""

    turn: Scope
    slots: RequestSlots
    prices_of: Callable[[Model], ModelPrices]
    given_as: str | None
    """The name that the model was given by, unless it is the user's own object."""
    is_streamed: bool
    is_recorded: bool
    native_tools: NativeTools
    refusal: Exception | None = None
    """Why an attempt was not admitted. A `FallbackModel` may hide it among its models' errors."""
    _deltas: list[ReplyDeltas] = field(default_factory=list)
    """Those of the attempts that make up the reply so far. A paused reply has several."""

    async def admit(self, attempt: RequestAttempt) -> AbstractContextManager[None]:
        model = attempt.model
        slots = self.slots.for_model(self.given_as, model.system, model.model_name)
        details: dict[str, Any] = {"provider": model.system}
        try:
            slot = await admit_request(self.turn, slots, details)
        except Exception as error:
            self.refusal = error
            raise
        return self._measuring(slot, attempt, details)

    @contextmanager
    def _measuring(
        self, slot: ExitStack, attempt: RequestAttempt, details: dict[str, Any]
    ) -> Iterator[None]:
        model, sent = attempt.model, attempt.messages[-1]
        failure: Exception | None = None
        # The slot goes back after the charge, so the next request sees what this one has spent.
        with slot, self.turn.child("model", model.model_name, _preview(sent), **details) as scope:
            if not isinstance(sent, ModelResponse):  # a `FallbackModel` has rejected a reply
                self.discard_deltas()
            if self.is_recorded:
                self._deltas.append(
                    ReplyDeltas(scope.node, scope.emit, scope.agent.fenced_language)
                )
                attempt.deltas = self._deltas[-1] if self.is_streamed else None
            try:
                yield
            except Exception as error:
                failure, reason = error, reason_for(error)
                scope.node.fail(reason.error, as_text(reason.message, PREVIEW_LENGTH))
                if attempt.deltas:
                    attempt.deltas.discard()
            finally:
                if attempt.response or not failure or may_be_billed(failure, model):
                    scope.charge(self._usage(attempt))
                self._note_native_tools(attempt, scope, is_dropped=bool(failure))
                scope.run.listeners.tracer.notify(ModelExchange(scope.node, sent, attempt.response))
            if attempt.response and not failure:
                scope.node.result = _preview(attempt.response)
                if self.is_recorded:
                    self._deltas[-1].finish(attempt.response)
        if failure:  # it is raised out here so that the node keeps the code `model_error`
            raise failure

    def _note_native_tools(self, attempt: RequestAttempt, scope: Scope, is_dropped: bool) -> None:
        """A reply that was stopped exposes its agent too, because its words stay in the history."""
        if response := attempt.response:
            sources = self.native_tools.untrusted_sources
            untrusted = [] if is_dropped else sources(response, attempt.model, attempt.parameters)
            scope.exposure.add(untrusted)
            _trace_native_calls(response, scope, untrusted)

    def words_so_far(self) -> str:
        return "".join(each.words for each in self._deltas)

    def discard_deltas(self) -> None:
        while self._deltas:
            self._deltas.pop().discard()

    def time_left(self) -> float:
        return self.turn.most_time_left()

    def _usage(self, attempt: RequestAttempt) -> Usage:
        response = attempt.response
        measured = response.usage if response and is_measured(response) else None
        tokens = measured or estimate_tokens(attempt.messages, attempt.parameters, response)
        cost = self.prices_of(attempt.model).cost(tokens, response, self.turn.rates)
        return Usage(1, tokens.input_tokens, tokens.output_tokens, cost, measured is None)


def _preview(message: ModelMessage) -> str:
    return as_text(text_of(message), PREVIEW_LENGTH)


async def admit_request(
    turn: Scope, slots: FairSemaphore | None, details: dict[str, Any]
) -> ExitStack:
    """Wait until a request may be sent. Closing the stack that is returned gives its slot back.

    The waits are recorded in `details`, which is for the request's node. A request that is never
    sent has no node, so its waits go to the turn's.
    """
    held = ExitStack()

    async def try_once() -> RateRefusal | None:
        # The rate limit is asked last, so that a request counts at the moment when it is sent. If
        # it refuses, the slot goes back, because runs with other keys can use it meanwhile.
        if slots:
            turn.check_spending()
            if not slots.try_acquire():
                with recording_wait(details, SETTING):
                    await slots.acquire(turn.run.id)
            held.callback(slots.release)
        await anyio.lowlevel.checkpoint_if_cancelled()
        if refusal := await turn.try_spending(requests=1):
            held.close()
        return refusal

    try:
        # Each bound has a queue of its own, so that a busy model does not hold up the others.
        kind = ("request", slots)
        await turn.run.rate_limiter.admit(kind, QueuedWork(details, turn.most_time_left), try_once)
        # Past this point, a cancellation is charged as a request in flight.
        await anyio.lowlevel.checkpoint_if_cancelled()
    except BaseException:
        held.close()
        for wait in details.get("waits", ()):
            add_wait(turn.node.details, **wait)
        raise
    return held


def _trace_native_calls(response: ModelResponse, request: Scope, untrusted: list[str]) -> None:
    """Add a node for each call below the request's. A provider does not say how long one took."""

    def preview(value: object) -> str:
        return as_text(request.run.secrets.hide_in_text(as_text(value)), PREVIEW_LENGTH)

    for each in calls_in(response):
        arguments = preview(each.call.args or "") if each.call else ""
        with request.child("tool", each.name, arguments, native=True) as scope:
            if each.name in untrusted:
                scope.expose(each.name)
            if each.result and each.result.outcome == "failed":
                scope.node.fail("failed", preview(each.result.content))
            elif each.result:
                scope.node.result = preview(each.result.content)
            elif response.state in ("incomplete", "interrupted"):
                scope.node.status = "cancelled"
