"""Turns messages that the host gave, which may be from any agent, into a history of ours."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from pydantic_ai.messages import (
    BinaryContent,
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)

from orchestrator._model.history import attachments
from orchestrator._model.history.compacted_view import SNIPPET_OUTPUT
from orchestrator._model.history.history import History
from orchestrator._model.history.pairing import paired, problem_with, result_as_text
from orchestrator._records.errors import ConfigError
from orchestrator._records.text import as_text, is_media
from sandbox.embedding import cut, pause, sendable

_ERROR_LENGTH = 300


def history_from(given: Any, conversation_id: str, has_tools: bool) -> History | None:
    """Return a history that shares nothing with `given`, or `None` if it would be empty.

    `has_tools` says whether the agent's requests define any native tool. Call this through
    `in_slices`. It raises `ConfigError` if `given` is not a list of valid messages.
    """
    if problem := problem_with(given):
        raise ConfigError(
            f"messages {problem}. To read messages from JSON, use pydantic-ai's "
            "ModelMessagesTypeAdapter."
        )
    messages = paired([_checked_copy(message, index) for index, message in enumerate(given)])
    if not messages:
        return None
    history = History(conversation_id, messages if has_tools else [*map(_without_calls, messages)])
    history.uncounted_bytes += _size_of_files(messages) - attachments.size_in(messages)
    return history


def _checked_copy(message: ModelMessage, index: int) -> ModelMessage:
    """Copy a message by way of the JSON that a store would keep, which also checks its types."""
    pause()
    try:
        if isinstance(message, ModelRequest):
            message = replace(message, parts=[p for part in message.parts for p in _told(part)])
        else:
            parts = [each for part in message.parts for each in _replied(part)]
            message = replace(message, parts=parts, state="complete")
        data = ModelMessagesTypeAdapter.dump_python([message], mode="json", warnings=False)
        [copy] = ModelMessagesTypeAdapter.validate_json(
            sendable(json.dumps(data, ensure_ascii=False))
        )
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise ConfigError(
            f"item {index} of messages is not a valid message: {cut(str(error), _ERROR_LENGTH)}"
        ) from error
    return copy


def _told(part: Any) -> Iterator[UserPromptPart | ToolReturnPart]:
    """Yield what is kept of a part of a request.

    System prompts and the records of changes to tools and settings were for the other agent, and
    this one has its own. So nothing is kept of those.
    """
    match part.part_kind:
        case "user-prompt":
            yield replace(part, content=_without_blanks(part.content))
        case "tool-return":
            content = _result_in(part)
            yield ToolReturnPart(
                part.tool_name, content, part.tool_call_id, timestamp=part.timestamp
            )
        case "retry-prompt" if part.tool_name:
            yield ToolReturnPart(part.tool_name, part.model_response(), part.tool_call_id)
        case "retry-prompt" | "retry-feedback":
            yield UserPromptPart(part.model_response())
        case "speech" if part.transcript:
            yield UserPromptPart(part.transcript)
        case "compaction" if part.content:
            yield UserPromptPart(f"(A summary of the conversation before this:)\n{part.content}")
        case "text" | "tool-call" | "thinking":
            raise TypeError(f"a {type(part).__name__} belongs in a ModelResponse")


def _replied(part: Any) -> Iterator[Any]:
    match part.part_kind:
        case "speech" | "compaction":
            if text := getattr(part, "transcript", None) or getattr(part, "content", None):
                yield TextPart(text)
        case "tool-call" if part.tool_kind:  # one of pydantic-ai's own tools, such as its search
            yield ToolCallPart(part.tool_name, part.args, part.tool_call_id)
        case _:
            yield part


def _result_in(part: ToolReturnPart) -> Any:
    """Return a result as text, with any media after it."""
    content = part.content
    is_ours = isinstance(content, str) or (
        isinstance(content, list)
        and any(map(is_media, content))
        and all(isinstance(item, str) or is_media(item) for item in content)
    )
    if is_ours and part.outcome == "success":
        return _without_blanks(content)
    text = part.model_response_str()
    return _without_blanks([text, *part.files]) if part.files else text


def _without_blanks(content: Any) -> Any:
    if not isinstance(content, list | tuple):
        return content
    return [item for item in content if not isinstance(item, str) or item.strip()] or ""


def _without_calls(message: ModelMessage) -> ModelMessage:
    """Write calls and results as text, since some providers refuse them if no tool is defined."""
    if isinstance(message, ModelResponse):
        return replace(message, parts=[*map(_call_as_text, message.parts)])
    if not isinstance(message.parts[0], ToolReturnPart):
        return message
    parts = [result_as_text(p) if isinstance(p, ToolReturnPart) else p for p in message.parts]
    return replace(message, parts=parts, metadata={SNIPPET_OUTPUT: True})


def _call_as_text(part: Any) -> Any:
    if not isinstance(part, ToolCallPart):
        return part
    return TextPart(f"\n(I called {part.tool_name} with {as_text(part.args or {})}.)")


def _size_of_files(messages: Sequence[ModelMessage]) -> int:
    contents = (getattr(part, "content", None) for each in messages for part in each.parts)
    items = (item for each in contents for item in (each if isinstance(each, list) else [each]))
    return sum(len(item.data) for item in items if isinstance(item, BinaryContent))
