"""Estimates how many tokens a prompt has, without a tokenizer."""

from collections.abc import Iterable
from typing import Any

from pydantic_ai.messages import (
    BinaryContent,
    ModelMessage,
    ModelResponse,
    ModelResponsePart,
    TextContent,
    ThinkingPart,
)
from pydantic_ai.models import ModelRequestParameters

from orchestrator._records.text import as_text, is_media

_BYTES_PER_TOKEN = 4
_TOKENS_PER_PART = 4
_TOKENS_PER_MEDIUM = 1500


def tokens_in_text(text: str) -> int:
    # Bytes are a better measure than characters, because other scripts take more of both.
    size = len(text) if text.isascii() else len(text.encode(errors="replace"))
    return -(-size // _BYTES_PER_TOKEN)


def characters_in(tokens: float, like: str) -> int:
    """Say how many characters of a text such as `like` make this many tokens."""
    return int(tokens * len(like) / max(tokens_in_text(like), 1))


def content_of(part: object) -> Any:
    """Return what any part of a message says. For a call, that is its arguments."""
    return getattr(part, "content", None) or getattr(part, "args", None) or ""


def tokens_in_part(part: object) -> int:
    content = content_of(part)
    items = content if isinstance(content, list) else [content]
    return _TOKENS_PER_PART + sum(map(_tokens_in_item, items))


def tokens_in(messages: Iterable[ModelMessage]) -> int:
    return sum(tokens_in_part(part) for message in messages for part in message.parts)


def hidden_reasoning_in(messages: Iterable[ModelMessage]) -> int:
    """Count the tokens of reasoning that responses carry back to a provider, but do not show."""
    hidden = 0
    for message in messages:
        if isinstance(message, ModelResponse) and any(map(_carries_reasoning, message.parts)):
            thoughts = [part for part in message.parts if isinstance(part, ThinkingPart)]
            reported = message.usage.output_reasoning_tokens
            shown = sum(map(tokens_in_part, thoughts if reported else message.parts))
            hidden += max((reported or message.usage.output_tokens) - shown, 0)
    return hidden


def _carries_reasoning(part: ModelResponsePart) -> bool:
    return isinstance(part, ThinkingPart) or "thought_signature" in (part.provider_details or {})


def tokens_in_parameters(parameters: ModelRequestParameters) -> int:
    """Estimate the instructions and the native tools."""
    texts = [part.content for part in parameters.instruction_parts or ()]
    for tool in parameters.tool_defs.values():
        texts += [tool.name, tool.description or "", as_text(tool.parameters_json_schema)]
    return sum(map(tokens_in_text, texts))


def _tokens_in_item(item: Any) -> int:
    if isinstance(item, BinaryContent) and item.media_type.startswith("text/"):
        return len(item.data) // _BYTES_PER_TOKEN
    if is_media(item):
        return _TOKENS_PER_MEDIUM
    return tokens_in_text(as_text(item.content if isinstance(item, TextContent) else item))
