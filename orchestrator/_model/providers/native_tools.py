"""Offers a provider's own tools to its model, and reads from a response what they did."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic_ai.messages import (
    ModelResponse,
    NativeToolCallPart,
    NativeToolReturnPart,
    TextPart,
)
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.native_tools import AbstractNativeTool

from orchestrator._model.providers.client import is_one_of, members_of
from orchestrator._records.errors import ConfigError
from orchestrator._spec.declarations.marks import options_in
from sandbox.embedding import marks_of, without_marks

REPORTS_CALLS = "reports_native_tool_calls"
"""The key in a model's profile that says whether its responses show each use of such a tool."""
_ADAPTERS_THAT_REPORT_CALLS = {"AnthropicModel", "OpenAIResponsesModel"}
_WITHOUT_OUTSIDE_DATA = ("tool_search", "image_generation")
_SEARCH, _FETCH, _CODE = "web_search", "web_fetch", "code_execution"


@dataclass
class NativeCall:
    """One use of a provider's tool. A reply that was suspended or cut off has only half of one."""

    name: str
    call: NativeToolCallPart | None = None
    result: NativeToolReturnPart[Any, Any] | None = None


def calls_in(response: ModelResponse) -> list[NativeCall]:
    calls: list[NativeCall] = []
    unanswered: dict[str, NativeCall] = {}
    for part in response.parts:
        if isinstance(part, NativeToolCallPart):
            calls.append(NativeCall(part.tool_name, part))
            unanswered[part.tool_call_id] = calls[-1]
        elif isinstance(part, NativeToolReturnPart):
            if call := unanswered.pop(part.tool_call_id, None):
                call.result = part
            else:
                calls.append(NativeCall(part.tool_name, result=part))
    return calls


class NativeTools:
    """The entries of an agent's `native_tools`, with their marks."""

    def __init__(self, entries: Sequence[Any]) -> None:
        self._tools = [without_marks(entry) for entry in entries]
        self._marked_untrusted = {
            entry.unique_id: options_in(marks_of(entry)).untrusted for entry in entries
        }

    def require_support(self, model: Model, agent: str) -> None:
        """Raise `ConfigError` if a model that may get the agent's requests lacks one of them."""
        for member in members_of(model):
            for tool in self._tools:
                if not (tool.optional or _supports(member, tool)):
                    raise ConfigError(
                        f"{agent} has {type(tool).__name__} in native_tools, which its model "
                        f"'{member.model_name}' does not offer through this API. Choose another "
                        "model, or make the tool with optional=True."
                    )

    def added_to(self, parameters: ModelRequestParameters, model: Model) -> ModelRequestParameters:
        """A pydantic-ai agent may have such tools already, and its own come first."""
        own = {tool.unique_id for tool in parameters.native_tools}
        # Not every adapter leaves out an optional tool that it lacks.
        usable = [t for t in self._tools if any(_is_sent(t, m) for m in members_of(model))]
        if added := [tool for tool in usable if tool.unique_id not in own]:
            return replace(parameters, native_tools=[*parameters.native_tools, *added])
        return parameters

    def untrusted_sources(
        self, response: ModelResponse, model: Model, parameters: ModelRequestParameters
    ) -> list[str]:
        """Name the untrusted tools whose data may be in a response, which need not be whole."""
        offered = [tool.unique_id for tool in parameters.native_tools if _is_sent(tool, model)]
        used = [call.name for call in calls_in(response)]
        if model.system == "anthropic" and _CODE not in offered:
            # Its web tools filter what they find with code, which counts as a use of them.
            web = [name for name in offered if name in (_SEARCH, _FETCH)]
            used = [each for name in used for each in (web if web and name == _CODE else [name])]
        if not reports_calls(model):
            used += offered
        if any(_signs_of_a_search(response, model, has_calls=bool(used))):
            used.append(_SEARCH)
        return [name for name in dict.fromkeys(used) if self._is_untrusted(name)]

    def _is_untrusted(self, name: str) -> bool:
        marked = self._marked_untrusted.get(name)
        return name not in _WITHOUT_OUTSIDE_DATA if marked is None else marked


def _supports(model: Model, tool: AbstractNativeTool) -> bool:
    return isinstance(tool, tuple(model.profile.get("supported_native_tools", ())))


def _is_sent(tool: AbstractNativeTool, model: Model) -> bool:
    return not tool.optional or _supports(model, tool)


def reports_calls(model: Model) -> bool:
    """Say whether a response with no call to a provider's tool proves that there was none."""
    return bool(model.profile.get(REPORTS_CALLS, is_one_of(_ADAPTERS_THAT_REPORT_CALLS, model)))


def _signs_of_a_search(response: ModelResponse, model: Model, has_calls: bool) -> Iterator[object]:
    """Some models search although they were offered no tool, and report no call."""
    yield getattr(response.usage, "web_searches", 0)
    yield response.usage.details.get("web_search_requests")
    yield model.system == "perplexity"
    yield model.profile.get("groq_always_has_web_search_builtin_tool")
    yield model.profile.get("openai_chat_supports_web_search") and "-search" in model.model_name
    if not has_calls:
        yield (response.provider_details or {}).get("annotations")
        for part in response.parts:
            if isinstance(part, TextPart):
                sources = (source for each in part.citations or () for source in each.sources)
                yield any(getattr(source, "url", None) for source in sources)
