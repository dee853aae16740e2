"""A conversation's messages, kept in a form that every provider accepts."""

import copy
import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelRequestPart,
    ModelResponse,
    ModelResponsePart,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)

from orchestrator._model.history import attachments
from orchestrator._model.history.compacted_view import SNIPPET_OUTPUT
from orchestrator._model.history.compaction_state import Compaction
from orchestrator._model.history.token_estimates import content_of
from orchestrator._model.replies.replies import sendable_json
from orchestrator._records.text import as_text, is_media, parts_of
from sandbox import Media
from sandbox.embedding import sendable, size_of

_BYTES_PER_PART = 1000


class History:
    """Keeps requests and responses alternating, and gives every tool call its result.

    Providers also refuse blank text, a call id that is used twice, and a lone surrogate. Any one of
    these would fail every later turn, so none gets into `messages`.
    """

    def __init__(self, conversation_id: str, messages: Sequence[ModelMessage] = ()) -> None:
        self.messages: list[ModelMessage] = []
        self.instructions = ""
        self.uncounted_bytes = 0
        """The memory that has been added, apart from tasks, since the turn last set this to 0."""
        self.compaction = Compaction()
        """How the messages that are sent differ from `messages`."""
        self.conversation_id = conversation_id
        self._call_ids: set[str] = set()
        self._unanswered: list[ToolCallPart] = []
        self._task: list[Any] = []
        """The parts of the latest task, if it has media."""
        for message in messages:  # an earlier release may have stored what providers refuse
            if isinstance(message, ModelResponse):
                self._add_response(message)
            else:
                self.instructions = message.instructions or ""
                self.uncounted_bytes += sum(map(_size_of, message.parts))
                self.uncounted_bytes += attachments.size_in([message])
                self.messages.append(replace(message, parts=[*map(self._restored, message.parts)]))

    @property
    def unanswered(self) -> list[ToolCallPart]:
        return self._unanswered[:]

    @property
    def open_response(self) -> ModelResponse | None:
        """The last response, if the model has yet to be told all that came of it."""
        if self._unanswered or isinstance(self.messages[-1], ModelResponse):
            return next(m for m in reversed(self.messages) if isinstance(m, ModelResponse))
        return None

    def instruct(self, instructions: str) -> None:
        """Set the instructions, also those of a request that has yet to be answered."""
        self.instructions, last = instructions, self.messages[-1] if self.messages else None
        if isinstance(last, ModelRequest) and last.instructions != instructions:
            self.messages[-1] = replace(last, instructions=instructions)

    def update_compaction(self, **changes: Any) -> None:
        self.compaction = Compaction(**vars(self.compaction) | changes)

    def copy(self) -> "History":
        other = copy.copy(self)
        other.messages, other._call_ids = self.messages[:], set(self._call_ids)
        return other

    def dated_as(self, original: "History") -> list[ModelMessage]:
        """List a copy's messages, with the original's last time on the parts that were added.

        So two copies to which the same was added are equal.
        """
        *earlier, last = self.messages
        end = original.messages[-1]
        if isinstance(last, ModelRequest):
            kept = end.parts if isinstance(end, ModelRequest) else []
            time = getattr(kept[-1] if kept else end, "timestamp", None)
            added = [replace(cast(Any, part), timestamp=time) for part in last.parts[len(kept) :]]
            last = replace(last, parts=[*kept, *added])
        return [*earlier, last]

    def say(self, text: str, media: Sequence[Media] = ()) -> None:
        self.uncounted_bytes += _BYTES_PER_PART + sys.getsizeof(text)
        self._add(UserPromptPart(self._content(text, media)))

    def add_to_report(self, text: str) -> None:
        """Add to what the model is about to be told of its last step, or else just say it."""
        last = self.messages[-1]
        part, position = last.parts[-1], (len(self.messages) - 1, len(last.parts) - 1)
        told = part.content if isinstance(part, ToolReturnPart | UserPromptPart) else None
        is_task = position in self.compaction.task
        if isinstance(last, ModelRequest) and isinstance(told, str) and not is_task:
            self.uncounted_bytes += sys.getsizeof(text)
            longer = replace(cast(Any, part), content=f"{told}\n{sendable(text)}")
            self.messages[-1] = replace(last, parts=[*last.parts[:-1], longer])
        else:
            self.say(text)

    def report_output(self, text: str, media: Sequence[Media]) -> None:
        """Tell the model what came of a reply that made no call, as in the text protocol."""
        self.say(text, media)
        self.messages[-1] = replace(self.messages[-1], metadata={SNIPPET_OUTPUT: True})

    def add_task(
        self, task: object, media: Sequence[Media], description: str | None = None
    ) -> None:
        """Add a task, with the media that were taken out of its data, after its inputs' names."""
        if description:
            self.say(description)
        self._task = parts_of(task) or []
        if parts := self._task:
            content = [part if is_media(part) else as_text(part) for part in parts]
            content = [p for p in content if not isinstance(p, str) or p.strip()]
            self._add(UserPromptPart(content + self._attached(media)))
        else:
            self._add(UserPromptPart(self._content(as_text(task), media)))
        index, count = len(self.messages) - 1, len(self.messages[-1].parts)
        added = range(count - (2 if description else 1), count)
        positions, lasting = tuple((index, n) for n in added), self.compaction.lasting
        if description:  # it is sent even after it has been summarised
            lasting = (*lasting[:1], positions[0])
        self.update_compaction(task=positions, lasting=lasting)

    def record(self, response: ModelResponse) -> ModelResponse:
        """Add a response. Return it as the turn should read it, which may be with no parts."""
        was_refused = response.finish_reason == "content_filter"
        return self._add_response(replace(response, parts=[]) if was_refused else response)

    def reject(self, report: str) -> None:
        """Tell the model why nothing in its last response is acted on."""
        if self._unanswered:
            self.answer_the_rest(report)
        else:
            self.say(report)

    def answer(self, call: ToolCallPart, text: str, media: Sequence[Media] = ()) -> None:
        self._unanswered = [other for other in self._unanswered if other is not call]
        self.uncounted_bytes += _BYTES_PER_PART + sys.getsizeof(text)
        self._add(ToolReturnPart(call.tool_name, self._content(text, media), call.tool_call_id))

    def answer_the_rest(self, text: str) -> None:
        for call in self._unanswered:
            self.answer(call, text)

    def interrupt(self, report: str) -> None:
        """Tell the model about a step that was cut short, if one was under way."""
        if self._unanswered:
            self.answer(self._unanswered[0], report)
            self.answer_the_rest("Interrupted too. The result before this lists all that had run.")
        elif isinstance(self.messages[-1], ModelResponse):
            self.say(report)

    def with_less_media(self, messages: list[ModelMessage]) -> list[ModelMessage] | None:
        """Remove some media, but not what the host put in the latest task. `None` if it cannot."""
        return attachments.with_less_media(messages, but=self._task)

    def replace_messages(self, messages: list[ModelMessage]) -> None:
        """Take on a copy of the messages that has less media."""
        self.uncounted_bytes += attachments.size_in(messages) - attachments.size_in(self.messages)
        self.messages = messages

    def _content(self, text: str, media: Sequence[Media]) -> Any:
        text = _not_blank(sendable(text))
        return [text, *self._attached(media)] if media else text

    def _attached(self, media: Sequence[Media]) -> list[Any]:
        """Make room for as many of these media as may be sent, and return them as content."""
        if not media:
            return []
        sent = attachments.LIMITS.select(media)
        self.replace_messages(attachments.with_room_for(sent, self.messages))
        self.uncounted_bytes += sum(len(each.data) for each in sent)
        return attachments.content(sent, media)

    def _add(self, part: ModelRequestPart) -> None:
        extends = bool(self.messages) and isinstance(self.messages[-1], ModelRequest)
        earlier = cast(ModelRequest, self.messages.pop()) if extends else ModelRequest([])
        self.messages.append(
            ModelRequest(
                [*earlier.parts, part],
                instructions=self.instructions,
                conversation_id=self.conversation_id,
                metadata=earlier.metadata,
            )
        )

    def _add_response(self, response: ModelResponse) -> ModelResponse:
        parts = [self._with_new_id(_sendable_part(p)) for p in _without_blanks(response.parts)]
        details = _sendable(response.provider_details)
        response = replace(response, parts=parts, provider_details=details)
        self._unanswered = response.tool_calls
        self.uncounted_bytes += sum(map(_size_of, parts))
        is_empty = not (self._unanswered or response.text)
        self.messages.append(
            replace(response, parts=[TextPart("(no reply)")]) if is_empty else response
        )
        return response

    def _with_new_id(self, part: ModelResponsePart) -> ModelResponsePart:
        if not isinstance(part, ToolCallPart):
            return part
        id = part.tool_call_id
        while id in self._call_ids:
            id = f"call_{len(self._call_ids)}" if id == part.tool_call_id else f"{id}_"
        self._call_ids.add(id)
        return part if id == part.tool_call_id else replace(part, tool_call_id=id)

    def _restored(self, part: ModelRequestPart) -> ModelRequestPart:
        if isinstance(part, ToolReturnPart):  # calls are answered in order
            part = replace(part, tool_call_id=self._unanswered.pop(0).tool_call_id)
        if isinstance(part, ToolReturnPart | UserPromptPart) and isinstance(part.content, str):
            return replace(part, content=cast(Any, _not_blank(part.content)))
        return part


def _size_of(part: ModelRequestPart | ModelResponsePart) -> int:
    return _BYTES_PER_PART + size_of(content_of(part))


def _not_blank(text: str) -> str:
    return text if text.strip() else "(empty)"


def _without_blanks(parts: Sequence[ModelResponsePart]) -> list[ModelResponsePart]:
    kept: list[ModelResponsePart] = []
    for part in parts:
        if not isinstance(part, TextPart) or part.content.strip():
            kept.append(part)
        elif kept and isinstance(kept[-1], TextPart):  # it may be the space between two words
            kept[-1] = replace(kept[-1], content=kept[-1].content + part.content)
    return kept


def _sendable_part(part: ModelResponsePart) -> ModelResponsePart:
    changes: dict[str, Any] = {}
    for name, value in vars(part).items():
        is_json = name == "args" and isinstance(value, str)
        if (repaired := sendable_json(value) if is_json else _sendable(value)) is not value:
            changes[name] = repaired
    return replace(part, **changes) if changes else part


def _sendable(value: Any) -> Any:
    """Replace the lone surrogates in text or in JSON data, at any depth."""
    if isinstance(value, str):
        return sendable(value)
    if isinstance(value, dict | list):
        with suppress(RecursionError):
            text = json.dumps(value, ensure_ascii=False, skipkeys=True, default=str)
            if (repaired := sendable(text)) != text:
                return json.loads(repaired)
    return value
