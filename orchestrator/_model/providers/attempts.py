"""Gets one whole response from one model, in as many attempts as that takes."""

from collections.abc import Awaitable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from typing import Protocol

import anyio
from pydantic_ai.exceptions import UnexpectedModelBehavior
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from orchestrator._model.providers.client import with_mentioned_tags
from orchestrator._model.providers.retries import Retries
from orchestrator._model.providers.streaming import can_stream, request_streamed
from orchestrator._model.replies.deltas import ReplyDeltas
from orchestrator._records.bounds import MAX_SUSPENSIONS

_SECONDS_TO_CANCEL_A_JOB = 2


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
                return response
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
