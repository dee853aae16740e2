"""A scripted model, for testing agents without a provider. The sandbox stays real.

model = ScriptedModel(code("return search('cats')"), "Found three.")
outcome = orchestrator.run(Researcher, "cats", model=model)
"""

import inspect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelResponse,
    TextPart,
    ToolCallPart,
    UserPromptPart,
)
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RequestUsage

__all__ = ["Request", "ScriptedModel", "code", "tool_call"]


@dataclass(frozen=True)
class Request:
    """What the model was asked."""

    instructions: str
    messages: list[ModelMessage]
    tools: list[str]
    settings: dict[str, Any]

    @property
    def task(self) -> str:
        """The latest user message: the task, or in the text protocol a snippet's result."""
        parts = [part for message in self.messages for part in message.parts]
        return str(next(p.content for p in reversed(parts) if isinstance(p, UserPromptPart)))

    @property
    def last(self) -> str:
        """The last thing that the model was told, such as a snippet's result."""
        return str(getattr(self.messages[-1].parts[-1], "content", ""))


@dataclass(frozen=True)
class _ToolCall:
    name: str
    arguments: dict[str, Any]


def tool_call(name: str, /, **arguments: Any) -> _ToolCall:
    """A reply that calls a native tool: `final_result`, or a contract."""
    return _ToolCall(name, arguments)


def code(source: str) -> _ToolCall:
    """A reply that runs a snippet, in whichever protocol the agent uses."""
    return tool_call("run_code", code=source)


_Reply: TypeAlias = str | _ToolCall | list[_ToolCall] | Exception | Callable[[Request], Any]


class ScriptedModel(Model):
    """Gives its replies in order, from the first, to each conversation that it is in.

    A reply is text, `code(...)`, `tool_call(...)`, a list of calls, an exception to raise, or a
    function, sync or async, from the `Request` to any of those. With `repeat`, the last reply is
    given for ever. Each request is billed as `tokens`, input and output.
    """

    def __init__(
        self,
        *replies: _Reply,
        repeat: bool = False,
        tokens: tuple[int, int] = (0, 0),
        name: str = "scripted",
    ) -> None:
        super().__init__()
        self.requests: list[Request] = []
        self._replies = replies
        self._repeat = repeat
        self._tokens = tokens
        self._name = name
        self._given: Counter[str | None] = Counter()

    @property
    def model_name(self) -> str:
        return self._name

    @property
    def system(self) -> str:
        return "scripted"

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        latest = messages[-1]
        assert isinstance(latest, ModelRequest)
        tools = list(model_request_parameters.tool_defs)
        request = Request(latest.instructions or "", messages, tools, dict(model_settings or {}))
        self.requests.append(request)
        reply: Any = self._next(latest.conversation_id, request)
        if callable(reply):
            reply = reply(request)
            reply = await reply if inspect.isawaitable(reply) else reply
        if isinstance(reply, Exception):
            raise reply
        parts = [_part(item, tools) for item in (reply if isinstance(reply, list) else [reply])]
        usage = RequestUsage(input_tokens=self._tokens[0], output_tokens=self._tokens[1])
        return ModelResponse(parts, usage=usage, model_name=self._name, provider_name=self.system)

    def _next(self, conversation: str | None, request: Request) -> _Reply:
        index = self._given[conversation]
        self._given[conversation] += 1
        if index >= len(self._replies) and not (self._repeat and self._replies):
            return LookupError(f"the script has no reply left for: {request.last}")
        return self._replies[min(index, len(self._replies) - 1)]


def _part(reply: str | _ToolCall, tools: list[str]) -> TextPart | ToolCallPart:
    if isinstance(reply, str):
        return TextPart(reply)
    if reply.name == "run_code" and not tools:
        return TextPart(f"```\n{reply.arguments['code']}\n```")
    return ToolCallPart(reply.name, reply.arguments)
