"""Leaves out the reasoning that a provider would refuse, because the prompt before it has changed.

Anthropic signs each thinking block over the instructions, the tools and the earlier messages. Many
things change those, including a user's `history_processor`. So each response carries a digest of
what was really sent before it, and its blocks go back only while that is still the same.
"""

import hashlib
import json
from dataclasses import replace
from typing import Any

from pydantic_ai.messages import BinaryContent, FileUrl, ModelMessage, ModelResponse, ThinkingPart
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.profiles.anthropic import anthropic_model_profile

_PREFIX = "prompt_digest"
"""The key in a response's metadata. It is part of the stored format."""
_BINDS = "anthropic_binds_thinking_blocks"
_SENT_FIELDS = ("part_kind", "tool_name", "tool_call_id", "args", "signature", "content")


def without_stale_reasoning(
    messages: list[ModelMessage], parameters: ModelRequestParameters, model: Model
) -> tuple[list[ModelMessage], str | None]:
    """Return the messages to send, and their digest if the model binds its reasoning to them."""
    if not _binds_reasoning(model):
        return messages, None
    instructions = [part.content for part in parameters.instruction_parts or ()]
    tools = [
        [t.name, t.description, t.parameters_json_schema] for t in parameters.tool_defs.values()
    ]
    digest, kept = hashlib.sha256(_encoded([instructions, tools])), []
    for message in messages:
        is_bound_to_this = (message.metadata or {}).get(_PREFIX) == digest.hexdigest()
        if isinstance(message, ModelResponse) and not is_bound_to_this:
            message = replace(message, parts=[p for p in message.parts if not _is_signed(p)])
        kept.append(message)
        for part in message.parts:
            digest.update(_encoded([getattr(part, name, None) for name in _SENT_FIELDS]))
    return kept, digest.hexdigest()


def bound_to(digest: str | None, response: ModelResponse) -> ModelResponse:
    if not (digest and any(map(_is_signed, response.parts))):
        return response
    return replace(response, metadata={**(response.metadata or {}), _PREFIX: digest})


def _binds_reasoning(model: Model) -> bool:
    # A provider's profile has this off where pydantic-ai cannot recover, as on Microsoft Foundry.
    name = model.model_name
    of_the_model: Any = anthropic_model_profile(name) if name.startswith("claude") else None
    return bool(model.profile.get(_BINDS) or (of_the_model or {}).get(_BINDS))


def _is_signed(part: object) -> bool:
    return isinstance(part, ThinkingPart) and part.signature is not None


def _encoded(data: object) -> bytes:
    return json.dumps(data, default=_identity).encode()


def _identity(item: object) -> str:
    if isinstance(item, BinaryContent):
        return hashlib.sha256(item.data).hexdigest()
    return item.url if isinstance(item, FileUrl) else repr(item)
