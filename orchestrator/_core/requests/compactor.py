"""Makes what is sent of a history smaller: it shortens old outputs, and summarises old messages."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from pydantic_ai.models import ModelRequestParameters

from orchestrator._core.requests.history_processor import call_processor
from orchestrator._core.requests.model_requests import MeteredModel
from orchestrator._core.tree.scope import Scope
from orchestrator._model.history import summaries
from orchestrator._model.history.compacted_view import (
    SHORT_OUTPUT,
    CompactedView,
    Exchange,
    output_text,
)
from orchestrator._model.history.compaction_state import Position
from orchestrator._model.history.history import History
from orchestrator._model.history.token_estimates import (
    characters_in,
    tokens_in,
    tokens_in_part,
    tokens_in_text,
)
from orchestrator._model.replies.replies import early_end
from orchestrator._spec.declarations.config import Config

# These are shares of the room that there is beside the instructions and the task. Each compaction
# invalidates the provider's cache, so it frees enough for many requests.
_FOR_OLD_MESSAGES = 0.4
_FOR_RECENT_MESSAGES = 0.15
_FOR_THE_SUMMARY = 0.2
_SHORTEST_SUMMARY, _LONGEST_SUMMARY = 40, 4000
_TRIES_AT_A_SUMMARY = 3
_SHORTEST_TRANSCRIPT = 100
_TOKENS_PER_NOTE = 40


@dataclass(kw_only=True)
class Compactor:
    """Changes a history's `compaction`, and never its messages. Sizes are in estimated tokens."""

    config: Config
    model: MeteredModel
    history: History
    scope: Scope
    save: Callable[[], Awaitable[None]]
    last_request_size: int = 0
    """The size of its latest request for a summary."""

    @property
    def view(self) -> CompactedView:
        has_variables = bool(self.config.language)
        return CompactedView(self.history.messages, self.history.compaction, has_variables)

    async def compact(self, room: float, request_size: float) -> None:
        """Bring the messages, apart from the task, well within `room`.

        A request for a summary has at most `request_size`. If one fails, this raises `CancelCall`.
        """
        as_last_sent, newest = self.view, self.view.newest
        if self._tokens_before(newest) > room * _FOR_OLD_MESSAGES:
            recent = self._start_of_recent(room * _FOR_RECENT_MESSAGES)
            self.history.update_compaction(
                shortened=max(self.history.compaction.shortened, recent[0] + 1)
            )
            if self._tokens_before(newest) > room * _FOR_OLD_MESSAGES:
                await self._summarise(as_last_sent, recent, room, request_size)
        if not self.view.task_is_new and not self._clip_newest_outputs(room):
            # It is the model's own last reply that does not fit.
            await self._summarise(self.view, self.view.end, room, request_size)
        await self.save()

    def _tokens_before(self, position: Position) -> int:
        view = self.view
        later = sum(each.tokens for each in view.exchanges() if each.position >= position)
        return view.tokens() - view.task_tokens() - later

    def _start_of_recent(self, room: float) -> Position:
        view = self.view
        start = max(view.newest, view.state.start)
        for exchange in reversed([each for each in view.exchanges() if each.position < start]):
            if (room := room - exchange.tokens) < 0:
                break
            start = exchange.position
        return start

    def _clip_newest_outputs(self, room: float) -> bool:
        """Cut the outputs that the model has not seen, if they do not fit. Say whether all fits."""
        view = self.view
        if view.tokens() - view.task_tokens() <= room:
            return True
        # Only one message is cut in this way at a time, so an earlier one is shortened instead.
        state, earlier = view.state, view.state.clipped[0]
        shortened = earlier + 1 if 0 < earlier < view.end[0] else 0
        self.history.update_compaction(clipped=(0, 0), shortened=max(state.shortened, shortened))
        view = self.view
        if (excess := view.tokens() - view.task_tokens() - room) <= 0:
            return True
        outputs = view.newest_outputs()
        left = sum(map(tokens_in_part, outputs)) - excess - _TOKENS_PER_NOTE * len(outputs)
        # Short outputs stay whole, and the others share what is left.
        texts = sorted(map(output_text, outputs), key=len)
        left = characters_in(left, "".join(texts))
        while len(texts) > 1 and len(texts[0]) * len(texts) <= left:
            left -= len(texts.pop(0))
        if texts:
            self.history.update_compaction(
                clipped=(view.end[0], max(left // len(texts), SHORT_OUTPUT))
            )
        return bool(texts) and left > 0

    async def _summarise(
        self, view: CompactedView, end: Position, room: float, request_size: float
    ) -> None:
        """Summarise all that is before `end`, in as many requests as that takes."""
        length = min(room * _FOR_THE_SUMMARY, request_size * _FOR_THE_SUMMARY, _LONGEST_SUMMARY)
        length = max(length, _SHORTEST_SUMMARY)
        waiting = [each for each in view.exchanges() if each.position < end]
        while True:
            summary = self.history.compaction.summary
            taken = summaries.OVERHEAD + max(tokens_in_text(summary), length) + length
            capacity = max(request_size - taken, _SHORTEST_TRANSCRIPT)
            count = _how_many_fit(waiting, capacity, view)
            batch, waiting = waiting[:count], waiting[count:]
            for piece in summaries.in_pieces(await self._transcript(batch, view), capacity):
                summary = await self._ask_for_summary(summary, piece, length)
            start, state = waiting[0].position if waiting else end, self.history.compaction
            self.history.update_compaction(
                summary=summary,
                start=start,
                kept=tuple(each for each in state.always_sent if each < start),
                refused_tasks=tuple(each for each in state.refused_tasks if each >= start),
            )
            if not waiting:
                return
            await self.save()  # so that a crash does not make anyone pay for this part twice

    async def _transcript(self, exchanges: list[Exchange], view: CompactedView) -> str:
        messages = [message for each in exchanges for message in each.messages]
        if messages and self.config.history_processor is not None:
            # The function may hide things from the provider, and then a summary must not show them.
            messages = await call_processor(self.config.history_processor, messages)
        return summaries.transcript(view.shortened(messages))

    async def _ask_for_summary(self, earlier: str, text: str, length: float) -> str:
        """A summary that is cut off is asked for again, in fewer words than there was room for."""
        settings, wanted = summaries.settings_from(self.config.model_settings), length
        for _ in range(_TRIES_AT_A_SUMMARY):
            request = summaries.request_for(earlier, text, wanted, self.history.conversation_id)
            self.last_request_size = summaries.OVERHEAD + tokens_in([request])
            response = await self.model.request(
                [request], settings, ModelRequestParameters(), self.scope, streamed=False
            )
            if not early_end(response):
                break
            wanted = max(min(wanted, response.usage.output_tokens or wanted) / 2, _SHORTEST_SUMMARY)
        return summaries.summary_in(response, earlier, text, length)


def _how_many_fit(exchanges: list[Exchange], capacity: float, view: CompactedView) -> int:
    """Count the first exchanges that fit in one request. The very first counts even if not."""
    for count, exchange in enumerate(exchanges):
        if (capacity := capacity - tokens_in(view.shortened(exchange.messages))) < 0:
            return max(count, 1)
    return len(exchanges)
