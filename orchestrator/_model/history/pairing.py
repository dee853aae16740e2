"""Puts messages from a user's code in the order that providers require."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelRequestPart,
    ModelResponse,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)

_BEGINNING = "(The conversation begins here.)"
_NO_RESULT = "No result of this call was recorded. It may or may not have run."


def problem_with(messages: object) -> str | None:
    """If this is not a list of messages, give the rest of a sentence that says so."""
    if not isinstance(messages, Sequence) or isinstance(messages, str | bytes | bytearray):
        return f"must be a list of pydantic-ai messages, not {type(messages).__name__}"
    for index, message in enumerate(messages):
        if not isinstance(message, ModelRequest | ModelResponse):
            kind = type(message).__name__
            return f"must hold only ModelRequest and ModelResponse, but item {index} is {kind}"
        kinds = (hasattr(part, "part_kind") for part in message.parts)
        if not (isinstance(message.parts, list | tuple) and all(kinds)):
            return f"must have a list of message parts in each message, but item {index} does not"
    return None


@dataclass
class _Round:
    """A response, and all that is said to the model before the next one."""

    response: ModelResponse | None
    request: ModelRequest | None = None
    results: dict[int, ToolReturnPart] = field(default_factory=dict)
    """The result of each call that has one, by the call's index."""
    said: list[ModelRequestPart] = field(default_factory=list)

    @property
    def calls(self) -> list[ToolCallPart]:
        return self.response.tool_calls if self.response else []


def paired(messages: Sequence[ModelMessage]) -> list[ModelMessage]:
    """Make requests and responses alternate, and have the results follow their calls, in order.

    A call with no result gets one that says so, and a result with no call becomes text.
    """
    rounds = [_Round(None)]
    waiting: dict[str, list[tuple[_Round, int]]] = {}
    for message in messages:
        last = rounds[-1]
        if isinstance(message, ModelRequest):
            last.request = message
            for part in message.parts:
                if not isinstance(part, ToolReturnPart):
                    last.said.append(part)
                elif callers := waiting.get(part.tool_call_id):
                    owner, index = callers.pop(0)
                    owner.results[index] = part
                else:
                    last.said.append(result_as_text(part))
            continue
        if last.response and not (last.calls or last.said):
            last.response = replace(message, parts=[*last.response.parts, *message.parts])
        else:
            rounds.append(last := _Round(message))
        # Some servers use an id again, and a result then belongs to the latest call that had it.
        waiting |= {call.tool_call_id: [] for call in last.calls}
        for index, call in enumerate(last.calls):
            waiting[call.tool_call_id].append((last, index))
    if len(rounds) > 1 and not rounds[0].said:
        rounds[0].said.append(UserPromptPart(_BEGINNING))
    return [message for each in rounds for message in _messages_of(each)]


def result_as_text(part: ToolReturnPart) -> UserPromptPart:
    text, files = part.model_response_str_and_user_content()
    text = f"(The result of a call to {part.tool_name}:)\n{text}"
    return UserPromptPart([text, *files] if files else text, timestamp=part.timestamp)


def _messages_of(each: _Round) -> list[ModelMessage]:
    parts: list[Any] = [
        each.results.get(index) or ToolReturnPart(call.tool_name, _NO_RESULT, call.tool_call_id)
        for index, call in enumerate(each.calls)
    ]
    parts += each.said
    request = replace(each.request or ModelRequest([]), parts=parts) if parts else None
    return [message for message in (each.response, request) if message]
