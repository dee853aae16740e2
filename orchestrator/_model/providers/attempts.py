"""Gets one whole response from one model, and decides what each failure on the way means."""

import random
import re
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from typing import Protocol

import anyio
from pydantic_ai import exceptions
from pydantic_ai.capabilities import TRANSIENT_MODEL_ERRORS
from pydantic_ai.exceptions import UnexpectedModelBehavior
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from orchestrator._model.history.attachments import readable_by
from orchestrator._model.providers.client import unwrapped, with_mentioned_tags
from orchestrator._model.providers.reasoning import bound_to, without_stale_reasoning
from orchestrator._model.providers.streaming import can_stream, request_streamed
from orchestrator._model.replies.deltas import ReplyDeltas
from orchestrator._records.bounds import MAX_SUSPENSIONS
from orchestrator._records.reason import Reason

_SECONDS_TO_CANCEL_A_JOB = 2
_DEFAULT_RETRIES = 2
_FIRST_DELAY, _LONGEST_DELAY = 0.5, 8.0
_LONGEST_RETRY_AFTER = 60.0
_CONFLICT = 409
_TURNED_AWAY = (
    exceptions.ModelHTTPError,
    exceptions.ModelQuotaExceededError,
    exceptions.ModelRateLimitError,
    exceptions.ModelRequestRejectedError,
    exceptions.ModelUnavailableError,
    exceptions.UserError,
)
_WRONG_LOOP = (
    "This Model object has connections that belong to another event loop. Give the model by its "
    "name, or make one Model object for each loop."
)


@dataclass
class RequestAttempt:
    """One request that the provider may bill."""

    model: Model
    messages: list[ModelMessage]
    parameters: ModelRequestParameters
    response: ModelResponse | None = None
    """The last that the provider said about it."""
    deltas: ReplyDeltas | None = None
    """The meter sets this, if the reply is wanted as it is written."""

    def keep(self, response: ModelResponse) -> None:
        self.response = response


class Metering(Protocol):
    async def admit(self, attempt: RequestAttempt) -> AbstractContextManager[None]:
        """Wait until an attempt may be made, or raise if it may not.

        Make the attempt at once, inside the block that is returned. However the block ends, it
        accounts for the attempt and frees its slot for another.
        """

    def time_left(self) -> float:
        """Say how many seconds there are until the deadline."""


class Retries:
    """The retries of one request. They take the place of the SDK's own, which nobody could charge.

    A model whose own retries cannot be turned off, such as one that a user wrote, gets none here.
    """

    def __init__(
        self, model: Model, settings: ModelSettings | None, time_left: Callable[[], float]
    ) -> None:
        self.settings = settings
        """The settings to send the request with."""
        self._time_left = time_left
        self._allowed = self._made = 0
        if model.provider and "max_retries" not in unwrapped(model).unsupported_settings:
            of_the_sdk = getattr(model.provider.client, "max_retries", _DEFAULT_RETRIES)
            given = ModelSettings(**(model.settings or {})) | (settings or {})
            self._allowed = given.get("max_retries", of_the_sdk)
            self.settings = (settings or ModelSettings()) | {"max_retries": 0}

    async def wait_or_raise(self, error: Exception) -> None:
        """Wait until it is time to try again, or raise `error` if there is to be no other try."""
        if self._made >= self._allowed or not _is_transient(error):
            raise error
        delay = getattr(error, "retry_after", None)
        if delay is None:
            # The jitter keeps the agents of a fan-out from all coming back at the same moment.
            delay = min(_FIRST_DELAY * 2**self._made, _LONGEST_DELAY) * random.uniform(0.75, 1)
        if delay > min(_LONGEST_RETRY_AFTER, self._time_left()):
            raise error
        self._made += 1
        await anyio.sleep(delay)

    def reset(self) -> None:
        """Start the count again, because only failures in a row are limited."""
        self._made = 0


class RetryingModel(WrapperModel):
    """Sends a request again after a failure, resumes a suspended reply, and awaits a queued one.

    A `FallbackModel` calls one of these in place of each of its models. So the meter also sees the
    responses that it rejects, and knows which model gave each.
    """

    def __init__(self, model: Model, meter: Metering) -> None:
        super().__init__(model)
        self._meter = meter

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        model, parameters = self.wrapped, model_request_parameters
        messages, prefix = without_stale_reasoning(readable_by(model, messages), parameters, model)
        retries = Retries(model, model_settings, self._meter.time_left)
        suspended: ModelResponse | None = None
        suspensions = 0
        while suspensions <= MAX_SUSPENSIONS:
            attempt = RequestAttempt(
                model, [*messages, suspended] if suspended else messages, parameters
            )
            measuring = await self._meter.admit(attempt)
            try:
                with measuring:
                    response = await _send(attempt, retries.settings)
                    if response.state == "suspended":
                        response = await _wait_for_job(response, attempt, retries)
                    attempt.response = response = with_mentioned_tags(response, model)
            except Exception as error:
                await retries.wait_or_raise(error)
                continue
            if suspended:
                parts, usage = [*suspended.parts, *response.parts], suspended.usage + response.usage
                response = replace(response, parts=parts, usage=usage)
            if response.state != "suspended":
                return bound_to(prefix, response)
            suspended, suspensions = response, suspensions + 1
            retries.reset()
        raise UnexpectedModelBehavior(f"the provider paused one reply over {MAX_SUSPENSIONS} times")


def _send(attempt: RequestAttempt, settings: ModelSettings | None) -> Awaitable[ModelResponse]:
    model, request = attempt.model, (attempt.messages, settings, attempt.parameters)
    if attempt.deltas and can_stream(model):
        return request_streamed(model, *request, attempt.deltas, attempt.keep)
    return model.request(*request)


async def _wait_for_job(
    job: ModelResponse, attempt: RequestAttempt, retries: Retries
) -> ModelResponse:
    """If the provider works on a response in the background, poll it until it is done."""
    model = attempt.model
    try:
        while job.state == "suspended" and (delay := model.continuation_delay(job)) is not None:
            attempt.response = job
            await anyio.sleep(delay)
            try:
                poll = [*attempt.messages, job]
                job = await model.request(poll, retries.settings, attempt.parameters)
                retries.reset()
            except Exception as error:
                await retries.wait_or_raise(error)
    except BaseException:
        # The job would run on, and be billed, with nobody to read its answer.
        with anyio.move_on_after(_SECONDS_TO_CANCEL_A_JOB, shield=True), suppress(Exception):
            await model.cancel_suspended_response(job)
        raise
    return job


def may_be_billed(error: Exception, model: Model) -> bool:
    """Say whether the provider may have worked on a request that ended with this error."""
    if isinstance(error, exceptions.ModelConnectionError):
        return error.phase not in ("pool", "connect")
    if isinstance(error, _TURNED_AWAY):
        return getattr(error, "in_stream", False)
    # An SDK can raise anything at all on a body that it does not expect.
    return bool(model.provider) or isinstance(
        error, exceptions.ModelAPIError | exceptions.UnexpectedModelBehavior
    )


def refuses_a_tool_choice(error: BaseException | None) -> bool:
    """Say whether an adapter or a server would not take a request's `tool_choice`."""
    if isinstance(error, BaseExceptionGroup):  # from a `FallbackModel`
        return any(map(refuses_a_tool_choice, error.exceptions))
    return isinstance(error, exceptions.ModelAPIError) and bool(
        re.search("tool.?choice", str(error), re.IGNORECASE)
    )


def reason_for(error: Exception) -> Reason:
    """Make the reason that a turn ends with when a request has failed for good."""
    what = "Every model failed" if isinstance(error, ExceptionGroup) else "The model failed"
    return Reason("model_error", f"{what}: {_describe(error)}", cause=error)


def _describe(error: Exception) -> str:
    if isinstance(error, ExceptionGroup):
        return "; ".join(map(_describe, error.exceptions))
    if _is_from_another_loop(error):
        return _WRONG_LOOP
    wait = getattr(error, "retry_after", None) or 0
    advice = f" (The provider asks for a wait of {wait:g} s.)" if wait >= 1 else ""
    return f"{type(error).__name__}: {error}{advice}"


def _is_transient(error: Exception) -> bool:
    if isinstance(error, exceptions.ModelHTTPError):
        if error.provider_retry_hint is not None:
            return error.provider_retry_hint
        if error.status_code == _CONFLICT:
            return True
    # A connection of another loop is dropped when it fails, so the next try can open a new one.
    return isinstance(error, TRANSIENT_MODEL_ERRORS) or _is_from_another_loop(error)


def _is_from_another_loop(error: BaseException) -> bool:
    signs = ("Event loop is closed", "different event loop", "different loop")
    if isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs):
        return True
    return error.__cause__ is not None and _is_from_another_loop(error.__cause__)
