"""Sorts a reply into words, reasoning and code, piece by piece as it arrives."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeAlias

from pydantic_ai import messages

from orchestrator._model.prompts.prompt import RUN_CODE
from orchestrator._model.replies import fences
from orchestrator._model.replies.replies import without_invented_output
from orchestrator._records.events import (
    CodeDelta,
    Delta,
    DeltasDiscarded,
    Event,
    TextDelta,
    ThinkingDelta,
)
from orchestrator._records.trace import Node
from sandbox.embedding import sendable

_Pieces: TypeAlias = Iterator[tuple[type[Delta], str]]

_CODE_BEGINS = re.compile(r'\s*+\{\s*+"code"\s*+:\s*+"')
_LONGEST_BEGINNING = 100
# Only whole escapes match, and the first half of a surrogate pair waits for the second.
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]++|\\[^u]|\\u(?![dD][89abAB])[0-9a-fA-F]{4}|\\u[dD].{3}\\u.{4})*+', re.DOTALL
)
_LONGEST_ESCAPE = 12
_MAY_BECOME_A_FENCE = re.compile(r"[ \t]*+(?:[`~]{0,2}|(?:```|~~~).*)")
_FENCE = re.compile(r"[ \t]*+(?P<fence>```++|~~~++)[ \t]*+(?P<tag>[\w+#-]*+)[^`]*+")
_LONGEST_FENCE_LINE = 200


class ReplyDeltas:
    """Emits the deltas of one request. In the end they add up to the reply as the turn reads it.

    `language` is given in the text protocol, where the code is in fenced blocks.
    """

    def __init__(self, node: Node, emit: Callable[[Event], None], language: str | None) -> None:
        self._node = node
        self._emit = emit
        self._language = language
        self._text = _FencedText(language)
        self._calls: dict[int, _CodeArgument] = {}
        self._emitted: list[tuple[type[Delta], str]] = []

    def add(self, event: messages.ModelResponseStreamEvent) -> None:
        match event:
            case messages.PartStartEvent(index=index, part=part):
                self._send(self._begin(index, part))
            case messages.PartDeltaEvent(delta=messages.TextPartDelta(content_delta=text)):
                self._send(self._text.add(text))
            case messages.PartDeltaEvent(delta=messages.ThinkingPartDelta(content_delta=str(text))):
                self._send(iter([(ThinkingDelta, text)]))
            case messages.PartDeltaEvent(
                index=index, delta=messages.ToolCallPartDelta(args_delta=str(text))
            ) if index in self._calls:
                self._send(self._calls[index].add(text))

    def finish(self, response: messages.ModelResponse) -> None:
        """Emit the whole reply, unless that is what has been emitted already.

        A model that cannot stream has emitted nothing. And some things show only at the end, such
        as that a reply began with a thought.
        """
        self._send(self._text.end())
        whole = list(_pieces_of(response, self._language))
        if _summary(whole) != _summary(self._emitted):
            self.discard()
            self._send(iter(whole))

    @property
    def words(self) -> str:
        return "".join(text for kind, text in self._emitted if kind is TextDelta)

    def discard(self) -> None:
        if self._emitted:
            self._emitted = []
            self._emit(DeltasDiscarded(self._node))

    def _begin(self, index: int, part: messages.ModelResponsePart) -> _Pieces:
        if isinstance(part, messages.TextPart):
            yield from self._text.add(part.content)
        elif isinstance(part, messages.ThinkingPart):
            yield ThinkingDelta, part.content
        elif isinstance(part, messages.ToolCallPart) and part.tool_name == RUN_CODE:
            yield CodeDelta, "\n" if self._calls else ""
            self._calls[index] = call = _CodeArgument()
            is_text = isinstance(part.args, str | None)
            yield from call.add(str(part.args or "")) if is_text else [(CodeDelta, _code_in(part))]

    def _send(self, pieces: _Pieces) -> None:
        for kind, text in pieces:
            if text:
                self._emitted.append((kind, text))
                self._emit(kind(self._node, sendable(text)))


def _pieces_of(response: messages.ModelResponse, language: str | None) -> _Pieces:
    yield ThinkingDelta, response.thinking or ""
    response = without_invented_output(response, language)
    text = _FencedText(language)
    yield from text.add(fences.parse(response.text or "", language).text)
    yield from text.end()
    calls = [call for call in response.tool_calls if call.tool_name == RUN_CODE]
    yield CodeDelta, "\n".join(map(_code_in, calls))


def _code_in(call: messages.ToolCallPart) -> str:
    with suppress(ValueError, RecursionError):
        match json.loads(call.args) if isinstance(call.args, str) else call.args:
            case {"code": str(code)}:
                return code
    return ""


def _summary(pieces: list[tuple[type[Delta], str]]) -> list[str]:
    """Join a reply's words, and its code. White space is left out, as the turn trims some."""
    joined = ("".join(text for of, text in pieces if of is kind) for kind in (TextDelta, CodeDelta))
    return ["".join(text.split()) for text in joined]


class _CodeArgument:
    """Decodes the string in `{"code": "..."}` from pieces that may end in the middle of escapes."""

    def __init__(self) -> None:
        self._unread = ""
        self._has_begun = self._has_ended = False

    def add(self, text: str) -> _Pieces:
        if self._has_ended:
            return
        self._unread += text
        if not self._has_begun:
            if not (beginning := _CODE_BEGINS.match(self._unread)):
                self._has_ended = len(self._unread) > _LONGEST_BEGINNING
                return
            self._has_begun, self._unread = True, self._unread[beginning.end() :]
        whole = _WHOLE_CHARACTERS.match(self._unread)
        assert whole
        self._unread = self._unread[whole.end() :]
        self._has_ended = self._unread.startswith('"') or len(self._unread) >= _LONGEST_ESCAPE
        try:
            yield CodeDelta, json.loads(f'"{whole[0]}"', strict=False)
        except ValueError:  # the turn tells the model about it
            self._has_ended = True


@dataclass
class _FencedText:
    """Tells words from code, line by line. It holds back only a line that may be a fence."""

    language: str | None
    _held: str = ""
    _is_line_begun: bool = False
    _open_fence: str = ""
    _kind: type[Delta] = field(default=TextDelta)

    def add(self, text: str) -> _Pieces:
        if not self.language:
            yield TextDelta, text
            return
        for piece in re.findall(r"[^\n]*\n|[^\n]+", text):
            line, self._held = self._held + piece, ""
            if self._is_line_begun or len(line) > _LONGEST_FENCE_LINE:
                yield self._kind, line
            elif line.endswith("\n"):
                yield from self._whole_line(line)
            elif _MAY_BECOME_A_FENCE.fullmatch(line):
                self._held = line
                continue
            else:
                yield self._kind, line
            self._is_line_begun = not line.endswith("\n")

    def end(self) -> _Pieces:
        line, self._held = self._held, ""
        yield from self._whole_line(line)

    def _whole_line(self, line: str) -> _Pieces:
        was_code = self._kind is CodeDelta
        if fence := _FENCE.fullmatch(line):
            tag = fence["tag"].lower()
            if not self._open_fence:
                self._open_fence = fence["fence"]
                is_code = not tag or fences.LANGUAGES.get(tag) == self.language
                self._kind = CodeDelta if is_code else TextDelta
            elif not tag and fence["fence"].startswith(self._open_fence):
                self._open_fence, self._kind = "", TextDelta
        if was_code == (self._kind is CodeDelta):  # the fences around code are left out
            yield self._kind, line
