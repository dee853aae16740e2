"""Decides which messages each try at a request sends, so that its prompt fits the window."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.usage import RequestUsage

from orchestrator._core.requests.compactor import Compactor
from orchestrator._core.requests.history_processor import processed
from orchestrator._model.history import attachments
from orchestrator._model.history.compacted_view import CompactedView
from orchestrator._model.history.compaction_state import Compaction
from orchestrator._model.history.token_estimates import (
    hidden_reasoning_in,
    tokens_in,
    tokens_in_parameters,
)
from orchestrator._model.providers.client import is_measured
from orchestrator._model.providers.overflow import Overflow, overflow_in
from orchestrator._model.replies.replies import filled_the_window
from orchestrator._records.errors import CancelCall
from orchestrator._records.reason import Reason

_FULL = 0.8
"""The share of the room that a history may fill. The rest is for the reply, and for our error."""
_BELOW_A_REFUSAL = 0.9
_LEAST_SCALE, _MOST_SCALE = 0.5, 4.0
_MOST_REFUSALS = 20
_MOST_FULL_WINDOWS = 2
"""How often a reply that ran into the end of the window is asked for again. Each is paid for."""


@dataclass(frozen=True)
class _Size:
    """The estimated tokens of a prompt."""

    instructions: int
    task: int
    total: int

    @property
    def fixed(self) -> int:
        """The part that no compaction makes smaller."""
        return self.instructions + self.task


class PromptFitter:
    """Serves one request of a turn: it compacts before each try, and learns from each refusal."""

    def __init__(
        self,
        compactor: Compactor,
        settings: Mapping[str, Any] | None,
        parameters: ModelRequestParameters,
    ) -> None:
        self._compactor, self._settings, self._parameters = compactor, settings, parameters
        self._config, self._history = compactor.config, compactor.history
        self._model = model = compactor.model.client.model
        if self._history.compaction.model != model.model_name:
            self._history.update_compaction(
                model=model.model_name, limit=None, scale=1, reasoning_counted=1
            )
        self._before: Compaction = self._history.compaction
        self._refused_above = math.inf
        """The estimated tokens to stay under, going by the refusals of this one request."""
        self._summary_size = math.inf
        self._refusals = 0
        self._size: _Size | None = None
        """The size of the latest try. It is not measured if no limit is known."""
        self._with_less_media: list[ModelMessage] | None = None

    async def messages(self) -> list[ModelMessage]:
        """Return the messages for the next try, or raise `CancelCall`."""
        self._size = None
        while self._limit < math.inf and not self._size:
            try:
                self._size = await self._fit()
            except CancelCall as failure:
                if not (overflow := overflow_in(failure.reason.cause)):
                    raise
                await self._learn_from_summary(overflow, failure)
        kept = self._with_less_media or self._history.messages
        view = CompactedView(kept, self._history.compaction, bool(self._config.language))
        whole, processor = view.whole_messages(), self._config.history_processor
        return view.shortened(whole if processor is None else await processed(processor, whole))

    async def learn_or_raise(self, failure: CancelCall) -> None:
        """Return if another try could succeed after this failure, and otherwise end the turn."""
        overflow = overflow_in(cause := failure.reason.cause)
        # Media that a provider refuses would fail every later request.
        may_be_media = overflow.in_bytes if overflow else attachments.may_have_caused(cause)
        sent = self._with_less_media or self._history.messages
        if may_be_media and (less := self._history.with_less_media(sent)):
            self._with_less_media = less
            return
        if not overflow:
            raise failure
        size = self._measure()
        self._refusals += 1
        may_try = self._config.compaction and self._refusals < _MOST_REFUSALS
        if not (may_try and self._learn(overflow, size)):
            raise self._give_up(size, failure)

    def accept(self, response: ModelResponse) -> bool:
        """Learn from a try that got a response. Return `False` if it has to be made again."""
        usage = response.usage if is_measured(response) else RequestUsage()
        if self._with_less_media:
            self._history.replace_messages(self._with_less_media)
            self._with_less_media = None
        elif self._size and usage.input_tokens:
            self._calibrate(usage.input_tokens)
        if not (self._config.compaction and filled_the_window(response)):
            return True
        self._refusals += 1
        size, window = self._measure(), Overflow(usage.total_tokens, usage.input_tokens)
        may_try = size.total > size.fixed and self._refusals <= _MOST_FULL_WINDOWS
        return not (may_try and self._learn(window, size))

    @property
    def _window(self) -> float:
        """How many tokens a prompt may have, going by the settings or by the model's profile."""
        if not (window := self._config.context_window or self._model.context_window):
            return math.inf
        settings: dict[str, Any] = {**(self._model.settings or {}), **(self._settings or {})}
        return window - min(int(settings.get("max_tokens") or 0), window / 2)

    @property
    def _limit(self) -> float:
        """How many estimated tokens a prompt may have."""
        if not self._config.compaction:
            return math.inf
        state = self._history.compaction
        return min(min(self._window, state.limit or math.inf) / state.scale, self._refused_above)

    def _measure(self) -> _Size:
        view, instructions = self._compactor.view, tokens_in_parameters(self._parameters)
        return _Size(instructions, view.task_tokens(), instructions + view.tokens())

    async def _fit(self) -> _Size:
        size, limit = self._measure(), self._limit
        if size.fixed >= limit:
            # Our sizes are estimates, so the provider has the last word, unless the user set one.
            is_over = size.fixed * self._history.compaction.scale >= self._window
            if self._config.context_window and is_over and self._compactor.view.task_is_new:
                raise self._give_up(size, None)
            if self._compactor.view.task_is_new:
                return size
            limit = size.fixed / _FULL  # the task has been accepted before, so it does fit
        room = (limit - size.fixed) * _FULL
        if size.total - size.fixed <= room:
            return size
        await self._compactor.compact(room, min(limit, self._summary_size))
        return self._measure()

    def _calibrate(self, counted: int) -> None:
        """Make the estimate of the latest try agree with the provider's count of it."""
        view = self._compactor.view
        whole = view.whole_messages()
        shown = tokens_in_parameters(self._parameters) + tokens_in(view.shortened(whole))
        hidden, scale, share = hidden_reasoning_in(whole), view.state.scale, 1.0
        if hidden and counted - hidden < shown * scale * _FULL:  # some providers drop old reasoning
            share = max(counted - shown * scale, 0) / hidden
        scale = min(max((counted - hidden * share) / shown, _LEAST_SCALE), _MOST_SCALE)
        self._history.update_compaction(scale=round(scale, 3), reasoning_counted=round(share, 3))

    def _learn(self, overflow: Overflow, size: _Size) -> bool:
        """Remember a limit that is below a refused prompt. Say whether the task fits under it."""
        if overflow.used:
            self._calibrate(overflow.used)
            size = self._measure()
        if overflow.limit:
            self._history.update_compaction(limit=overflow.limit)
        is_new = self._compactor.view.task_is_new
        if not (overflow.limit and self._limit < size.total):
            sure_to_fit = size.instructions if is_new else size.fixed
            below = sure_to_fit + (size.total - sure_to_fit) * _BELOW_A_REFUSAL
            self._refused_above = min(self._refused_above, below)
            if not overflow.limit:
                self._remember(below)
        return size.fixed < self._limit

    async def _learn_from_summary(self, overflow: Overflow, failure: CancelCall) -> None:
        """Make the next requests for a summary smaller than the one that was refused."""
        self._refusals += 1
        if self._refusals >= _MOST_REFUSALS:
            raise self._give_up(self._measure(), failure)
        refused = self._compactor.last_request_size
        self._summary_size = refused / 2
        if overflow.limit:
            self._history.update_compaction(limit=overflow.limit)
        else:
            self._remember(refused)

    def _remember(self, estimated: float) -> None:
        """Keep a limit that was guessed, but none below what the provider has just accepted."""
        state, earlier = self._history.compaction, self._history.messages[-2:-1]
        accepted = sum(m.usage.input_tokens for m in earlier if isinstance(m, ModelResponse))
        limit = max(int(estimated * state.scale), accepted)
        self._history.update_compaction(limit=min(limit, state.limit or limit))

    def _give_up(self, size: _Size, failure: CancelCall | None) -> CancelCall:
        """End the turn, and leave the conversation so that its next turn can succeed."""
        cause = failure.reason.cause if failure else None
        overflow, scale = overflow_in(cause), self._history.compaction.scale
        limit = overflow.limit if overflow else int(self._window)
        used = round(size.total * scale)
        message = (
            f"The prompt is too long for the model's context window"
            f"{f', which has room for {limit:,} tokens' if limit else ''}. It has about {used:,} "
            f"tokens, of which the message has {round(size.task * scale):,} and the agent's "
            f"instructions and tools have {round(size.instructions * scale):,}."
        )
        if self._compactor.view.task_is_new:
            # Nothing of the earlier conversation is given up for a message that is never read.
            before = self._before
            self._history.compaction = replace(
                before,
                refused_tasks=(*before.refused_tasks, before.task[-1]),
                limit=(overflow and overflow.limit) or before.limit,
            )
            message += (
                " The message is left out of later requests. Send a shorter one, or pass large "
                "data as inputs or files."
            )
        message += f" {failure.reason.message}" if failure else ""
        return CancelCall(
            Reason("model_error", message, "context_window", limit, used, cause=cause)
        )
