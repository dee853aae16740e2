"""Scripted and recorded models, for testing agents without a provider. The sandbox stays real.

model = ScriptedModel(code("return search('cats')"), "Found three.")
outcome = orchestrator.run(Researcher, "cats", model=model)
"""

import inspect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelResponse,
    TextPart,
    ToolCallPart,
    UserPromptPart,
)
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.native_tools import SUPPORTED_NATIVE_TOOLS, AbstractNativeTool
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RequestUsage

from orchestrator._model.history import attachments, summaries
from orchestrator._model.providers.native_tools import REPORTS_CALLS
from orchestrator._testing.cassette import Cassette

__all__ = ["Cassette", "Request", "ScriptedModel", "code", "tool_call"]


@dataclass(frozen=True)
class Request:
    """One request that a `ScriptedModel` got. It is in `requests`, and reply functions take it.

    model = ScriptedModel(lambda request: request.task.upper())
    orchestrator.run(Echo, "hello", model=model)
    assert model.requests[0].task == "hello"
    """

    instructions: str
    """The agent's instructions, as the model gets them."""
    messages: list[ModelMessage]
    """The conversation so far, as pydantic-ai messages. The last one is this request."""
    tools: list[str]
    """The names of the native tools that the model may call, such as `run_code`."""
    settings: dict[str, Any]
    """The model settings that were sent with the request."""

    @property
    def task(self) -> str:
        """The latest user message: the task, or in the text protocol a snippet's result."""
        parts = [part for message in self.messages for part in message.parts]
        return _text(next(p.content for p in reversed(parts) if isinstance(p, UserPromptPart)))

    @property
    def last(self) -> str:
        """The last thing that the model was told, such as a snippet's result."""
        return _text(getattr(self.messages[-1].parts[-1], "content", ""))


def _text(content: object) -> str:
    return attachments.text_of(content) or str(content)


@dataclass(frozen=True)
class _ToolCall:
    name: str
    arguments: dict[str, Any]


def tool_call(name: str, /, **arguments: Any) -> _ToolCall:
    """Make a reply that calls a native tool.

        model = ScriptedModel(tool_call("final_result", claim="Heaps are trees."))

    Args:
        name: The tool's name: `final_result`, or that of a contract.
        **arguments: The arguments of the call.

    Returns:
        A reply for `ScriptedModel`. Put several in a list to make them in one reply.
    """
    return _ToolCall(name, arguments)


def code(source: str) -> _ToolCall:
    """Make a reply that runs a snippet, in whichever protocol the agent uses.

        model = ScriptedModel(code("return 6 * 7"), "It is 42.")

    Args:
        source: The snippet, in the agent's language.

    Returns:
        A reply for `ScriptedModel`. It calls `run_code`, or is a fenced block of code if the
        request offers no native tools.
    """
    return tool_call("run_code", code=source)


_Reply: TypeAlias = str | _ToolCall | list[_ToolCall] | Exception | Callable[[Request], Any]


class ScriptedModel(Model):
    """A model that gives fixed replies in order. Each conversation starts from the first reply.

        model = ScriptedModel(code("return search('cats')"), "Found three.")
        outcome = orchestrator.run(Researcher, "cats", model=model)
        print(model.requests[1].last)

    Args:
        *replies: Each is text, `code(...)`, `tool_call(...)`, a list of calls, an exception to
            raise, or a sync or async function that takes the `Request` and returns any of those.
        repeat: Whether to keep giving the last reply once all have been given. Otherwise a further
            request fails.
        tokens: The input tokens and output tokens that each request is billed for.
        name: The model's name, under which `register_rates` can give it a price.
        summary: The reply to each request for a summary of a long conversation. It is text, an
            exception or a function. Such a request uses up none of `replies`.
    """

    def __init__(
        self,
        *replies: _Reply,
        repeat: bool = False,
        tokens: tuple[int, int] = (0, 0),
        name: str = "scripted",
        summary: str | Exception | Callable[[Request], Any] = "(A scripted summary.)",
    ) -> None:
        super().__init__(profile=cast(Any, {REPORTS_CALLS: True}))
        self.requests: list[Request] = []
        """Every request for one of the replies, from all conversations, in the order of arrival."""
        self.summary_requests: list[Request] = []
        """Every request for a summary. These are not in `requests`."""
        self._summary = summary
        self._replies = replies
        self._repeat = repeat
        self._tokens = tokens
        self._name = name
        self._given: Counter[str | None] = Counter()

    @property
    def model_name(self) -> str:
        """The `name` that the model was given."""
        return self._name

    @property
    def system(self) -> str:
        """The name of the provider, which is always `scripted`."""
        return "scripted"

    @classmethod
    def supported_native_tools(cls) -> frozenset[type[AbstractNativeTool]]:
        """Accept any `native_tools`, although a script never uses them.

        Returns:
            All of pydantic-ai's kinds.
        """
        return SUPPORTED_NATIVE_TOOLS

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        """Add a request to `requests`, and give the next reply. The orchestrator calls this.

        Args:
            messages: The conversation so far, which ends with the new request.
            model_settings: The settings for this request. They are only recorded.
            model_request_parameters: The native tools that the model is offered.

        Returns:
            The conversation's next reply, billed as `tokens`.

        Raises:
            LookupError: The conversation has had every reply, and there is none to repeat.
            Exception: The next reply is an exception, or is a function that raises or returns one.
        """
        latest = messages[-1]
        assert isinstance(latest, ModelRequest)
        tools = list(model_request_parameters.tool_defs)
        settings = dict(model_settings or {})
        for_answers = [tool.name for tool in model_request_parameters.output_tools]
        choice = settings.get("tool_choice")
        allowed = choice if isinstance(choice, list) else for_answers if choice == "none" else tools
        request = Request(latest.instructions or "", messages, allowed, settings)
        is_summary = summaries.IS_SUMMARY in (latest.metadata or {})
        (self.summary_requests if is_summary else self.requests).append(request)
        reply: Any = self._summary if is_summary else self._next(latest.conversation_id, request)
        if callable(reply):
            reply = reply(request)
            reply = await reply if inspect.isawaitable(reply) else reply
        if isinstance(reply, Exception):
            raise reply
        parts = [_part(item, tools) for item in (reply if isinstance(reply, list) else [reply])]
        # The detail shows that zero tokens are meant. A usage that is all zeros would be estimated.
        usage = RequestUsage(
            input_tokens=self._tokens[0], output_tokens=self._tokens[1], details={"scripted": 1}
        )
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
