"""The messages that are sent for a history that has been compacted.

The work here depends on what follows the summary, and not on the length of the whole history.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelResponse,
    ToolReturnPart,
    UserPromptPart,
)

from orchestrator._model.history.compaction_state import Compaction, Position
from orchestrator._model.history.token_estimates import (
    hidden_reasoning_in,
    tokens_in,
    tokens_in_part,
)
from orchestrator._records.text import as_text
from sandbox.embedding import cut

SNIPPET_OUTPUT = "starts_with_snippet_output"
"""The key in a request's metadata that tells a result in the text protocol from a task."""
SHORT_OUTPUT = 200
"""How many characters are sent of an old output."""
_SUMMARY = (
    "(The earlier part of this conversation has been replaced by the summary below, to fit your "
    "context window.{variables} The summary is a record of what happened, and not a new request.)"
)
_SHORTENED = "[Shortened to fit your context window.{variables}]"
_VARIABLES = " Your variables and files are untouched by this."
_REFUSED = "(A message was left out here, because it was too long for your context window.)"


@dataclass(frozen=True)
class Exchange:
    """Messages that stay together: a reply with its results, or one thing that the user said."""

    position: Position
    messages: list[ModelMessage]
    """Its outputs are whole here."""
    tokens: int
    """Its size. What is always sent, such as the latest task, counts as nothing here."""


@dataclass(frozen=True)
class CompactedView:
    history: list[ModelMessage]
    state: Compaction
    has_variables: bool

    @property
    def end(self) -> Position:
        return len(self.history) - 1, len(self.history[-1].parts)

    @property
    def task_is_new(self) -> bool:
        """Whether the model has yet to reply to the latest task."""
        return any(index == len(self.history) - 1 for index, _ in self.state.task)

    @property
    def newest(self) -> Position:
        """Where that begins which the model is to act on: a new task, or else its last reply."""
        return self.state.task[0] if self.task_is_new else (max(len(self.history) - 2, 0), 0)

    def whole_messages(self) -> list[ModelMessage]:
        """Return the summary and all that follows it, before any output is shortened."""
        (first, skipped), state = self.state.start, self.state
        if not (state.summary or state.refused_tasks):
            return self.history[:]
        sent = [self._message(index) for index in range(first, len(self.history))]
        if not state.summary:
            return sent
        summary = f"{self._worded(_SUMMARY)}\n\n{state.summary}"
        head = [UserPromptPart(summary), *map(self._part, state.kept)]
        if isinstance(sent[0], ModelRequest):
            return [replace(sent[0], parts=[*head, *sent[0].parts[skipped:]]), *sent[1:]]
        return [ModelRequest(head), *sent]

    def shortened(self, messages: list[ModelMessage]) -> list[ModelMessage]:
        """Shorten the outputs in some of the whole messages, or in what a user made of them."""
        return [*map(self._with_short_outputs, messages)] if self._lengths else messages

    def tokens(self) -> int:
        return self._tokens_in(self.whole_messages())

    def task_tokens(self) -> int:
        return sum(tokens_in_part(self._part(position)) for position in self.state.always_sent)

    def newest_outputs(self) -> list[Any]:
        """Return the outputs that the last request has, as they are kept."""
        index, count = self.end
        positions = [(index, n) for n in range(count) if (index, n) >= self.state.start]
        return [self.history[index].parts[p[1]] for p in positions if self._is_output(p)]

    def exchanges(self) -> list[Exchange]:
        """Divide all that follows the summary at each place where a summary could end."""
        return list(self._exchanges())

    def _exchanges(self) -> Iterator[Exchange]:
        for index in range(self.state.start[0], len(self.history)):
            message = self.history[index]
            if isinstance(message, ModelResponse):
                following = [(index + 1, n) for n in range(len(self.history[index + 1].parts))]
                outputs = [self._part(each) for each in following if self._is_output(each)]
                both: list[ModelMessage] = [message, *([ModelRequest(outputs)] if outputs else [])]
                yield Exchange((index, 0), both, self._tokens_in(both))
                continue
            for position in ((index, n) for n in range(len(message.parts))):
                if position >= self.state.start and not self._is_output(position):
                    part = self._part(position)
                    tokens = 0 if position in self.state.always_sent else tokens_in_part(part)
                    yield Exchange(position, [ModelRequest([part])], tokens)

    def _message(self, index: int) -> ModelMessage:
        if isinstance(message := self.history[index], ModelResponse):
            return message
        parts = [self._part((index, number)) for number in range(len(message.parts))]
        return message if parts == message.parts else replace(message, parts=parts)

    def _part(self, position: Position) -> Any:
        part: Any = self.history[position[0]].parts[position[1]]
        return replace(part, content=_REFUSED) if position in self.state.refused_tasks else part

    def _tokens_in(self, whole: list[ModelMessage]) -> int:
        # Reasoning is in the provider's own tokens, so it must not be scaled as an estimate is.
        reasoning = hidden_reasoning_in(whole) * self.state.reasoning_counted / self.state.scale
        return tokens_in(self.shortened(whole)) + int(reasoning)

    @cached_property
    def _lengths(self) -> dict[object, int]:
        """How many characters are sent of each output that is not sent whole."""
        state = self.state
        lengths = dict([state.clipped] if state.clipped[1] else [])
        lengths |= dict.fromkeys(range(state.start[0], state.shortened), SHORT_OUTPUT)
        outputs, others = {}, set()
        for index, length in lengths.items():
            for number, part in enumerate(self.history[index].parts):
                if self._is_output((index, number)):
                    outputs[_key(part)] = length
                elif isinstance(part, UserPromptPart):  # a given history can repeat its times
                    others.add(_key(part))
        return {key: length for key, length in outputs.items() if key not in others}

    def _with_short_outputs(self, message: ModelMessage) -> ModelMessage:
        if isinstance(message, ModelResponse):
            return message
        parts = [
            self._shortened(part, length) if (length := self._lengths.get(_key(part))) else part
            for part in message.parts
        ]
        return replace(message, parts=parts)

    def _is_output(self, position: Position) -> bool:
        message = self.history[position[0]]
        if isinstance(message.parts[position[1]], ToolReturnPart):
            return True
        return position[1] == 0 < position[0] and SNIPPET_OUTPUT in (message.metadata or {})

    def _shortened(self, part: Any, length: int) -> Any:
        text, note = output_text(part), self._worded(_SHORTENED)
        if isinstance(part.content, str) and len(text) <= length + 2 * len(note):
            return part
        return replace(part, content=f"{cut(text, length)}\n{note}")

    def _worded(self, note: str) -> str:
        return note.format(variables=_VARIABLES if self.has_variables else "")


def _key(part: Any) -> object:
    """Identify an output by what a `history_processor` leaves alone when it changes the text."""
    return getattr(part, "tool_call_id", None) or getattr(part, "timestamp", None)


def output_text(part: Any) -> str:
    """Return the text of an output, without its media."""
    if isinstance(part.content, list):
        return "\n".join(item for item in part.content if isinstance(item, str))
    return as_text(part.content)
