"""A conversation's messages, kept in a form that every provider accepts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelRequestPart,
    ModelResponse,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)

from orchestrator._records.media import is_media, parts_of
from orchestrator._records.text import as_text


class History:
    """Keeps requests and responses alternating, and gives every tool call its result."""

    def __init__(self, conversation_id: str, messages: Sequence[ModelMessage] = ()) -> None:
        self.messages = list(messages)
        self._conversation_id = conversation_id
        requests = (message for message in reversed(messages) if isinstance(message, ModelRequest))
        self.instructions = next((request.instructions or "" for request in requests), "")
        self._unanswered = _unanswered(messages)

    def say(self, task: object) -> None:
        parts = parts_of(task)
        content = [p if is_media(p) else as_text(p) for p in parts] if parts else as_text(task)
        self._add(UserPromptPart(content))

    def record(self, response: ModelResponse) -> None:
        if not response.tool_calls and not (response.text or "").strip():
            # Providers reject an empty message when it is sent back to them.
            response = replace(response, parts=[TextPart("(no reply)")])
        self.messages.append(response)
        self._unanswered = list(response.tool_calls)

    def answer(self, call: ToolCallPart, text: str) -> None:
        self._unanswered = [other for other in self._unanswered if other is not call]
        self._add(ToolReturnPart(call.tool_name, text, call.tool_call_id))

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

    def _add(self, part: ModelRequestPart) -> None:
        extends = bool(self.messages) and isinstance(self.messages[-1], ModelRequest)
        earlier = cast(ModelRequest, self.messages.pop()).parts if extends else ()
        self.messages.append(
            ModelRequest(
                [*earlier, part],
                instructions=self.instructions,
                conversation_id=self._conversation_id,
            )
        )


def _unanswered(messages: Sequence[ModelMessage]) -> list[ToolCallPart]:
    answers = 0
    for message in reversed(messages):
        if isinstance(message, ModelResponse):
            return message.tool_calls[answers:]  # they are answered in order
        answers += sum(isinstance(part, ToolReturnPart) for part in message.parts)
    return []
