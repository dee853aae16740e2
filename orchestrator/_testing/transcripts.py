"""A request as a cassette keeps it: a list of texts, without settings, call ids or reasoning."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

from pydantic_ai import messages as ai
from pydantic_ai.models import ModelRequestParameters

from orchestrator._model.history import attachments, summaries
from orchestrator._model.history.compacted_view import SNIPPET_OUTPUT
from orchestrator._records.text import as_text, is_media

Role: TypeAlias = Literal["instructions", "tool", "user", "model", "result", "to_summarise"]
_ATTACHMENT = "[attachment]"
_UNREADABLE = re.compile(".{1,200}".join(map(re.escape, attachments.UNREADABLE.split("{}"))))


class TranscriptEntry(NamedTuple):
    role: Role
    text: str


Transcript: TypeAlias = tuple[TranscriptEntry, ...]


def transcript_of(
    messages: Sequence[ai.ModelMessage],
    parameters: ModelRequestParameters,
    ignored: Sequence[re.Pattern[str]],
) -> Transcript:
    entries = list(_prompt(messages, parameters))
    for message in messages:
        entries += _said(message) if isinstance(message, ai.ModelResponse) else _told(message)
    for pattern in ignored:
        entries = [TranscriptEntry(role, pattern.sub("[ignored]", text)) for role, text in entries]
    return tuple(entries)


def _prompt(
    messages: Sequence[ai.ModelMessage], parameters: ModelRequestParameters
) -> Iterator[TranscriptEntry]:
    texts = [part.content for part in parameters.instruction_parts or ()]
    for text in texts or [getattr(messages[-1], "instructions", None) or ""]:
        yield TranscriptEntry("instructions", text)
    for tool in parameters.tool_defs.values():
        schema = json.dumps(tool.parameters_json_schema, ensure_ascii=False, sort_keys=True)
        yield TranscriptEntry("tool", f"{tool.name}: {tool.description or ''}\n{schema}")
    for native in parameters.native_tools:  # its fields can hold credentials
        yield TranscriptEntry("tool", native.unique_id)


def _said(response: ai.ModelResponse) -> Iterator[TranscriptEntry]:
    if text := "".join(part.content for part in response.parts if isinstance(part, ai.TextPart)):
        yield TranscriptEntry("model", text)
    for call in response.tool_calls:
        arguments = call.args.items() if isinstance(call.args, dict) else [("", call.args or "")]
        lines = [f"{name}: {as_text(value)}" for name, value in arguments]
        yield TranscriptEntry("model", "\n".join([call.tool_name, *lines]))


def _told(request: ai.ModelRequest) -> Iterator[TranscriptEntry]:
    metadata = request.metadata or {}
    for index, part in enumerate(request.parts):
        role: Role = "result"
        if summaries.IS_SUMMARY in metadata:
            role = "to_summarise"
        elif isinstance(part, ai.UserPromptPart | ai.SystemPromptPart):
            role = "result" if index == 0 and SNIPPET_OUTPUT in metadata else "user"
        yield TranscriptEntry(role, _text(getattr(part, "content", "")))


def _text(content: object) -> str:
    if isinstance(content, list):
        return "\n".join(map(_text, content))
    if is_media(content):
        return _ATTACHMENT
    text = as_text(content.content if isinstance(content, ai.TextContent) else content)
    # The recorded model may have got this note in place of an attachment.
    return _UNREADABLE.sub(_ATTACHMENT, text)
