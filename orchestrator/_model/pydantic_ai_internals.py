"""Every private name of pydantic-ai that this package uses.

None is read with a default, so a release that renames one fails loudly, and so does a test.
"""

import inspect
from collections.abc import Iterator
from typing import Any

from pydantic_ai import Agent
from pydantic_ai._file_input import unsupported_file_input as unsupported_file_input
from pydantic_ai._function_schema import FunctionSchema
from pydantic_ai._utils import abandon_threads_on_cancel as abandon_threads_on_cancel
from pydantic_ai.agent import AbstractAgent, WrapperAgent
from pydantic_ai.models import Model, ModelRequestParameters, _with_framing_announcement
from pydantic_ai.providers import Provider
from pydantic_ai.settings import ModelSettings
from pydantic_ai.toolsets import ToolsetTool
from pydantic_ai.toolsets._deferred_wrapper import _WrappedTool
from pydantic_ai.toolsets.combined import _CombinedToolsetTool
from pydantic_ai.toolsets.function import FunctionToolsetTool


def refresh_http_client(model: Model) -> None:
    """Replace connections that were opened on an event loop that has ended since.

    pydantic-ai's agents do this before each run. The only public way to it is to enter the model,
    and leaving it again would close a client that belongs to the user.
    """
    model._refresh_http_client()


def with_framing_setting(
    parameters: ModelRequestParameters, settings: ModelSettings | None
) -> ModelRequestParameters:
    """Add the one setting that `prepare_messages` reads, which it finds only in the parameters."""
    return _with_framing_announcement(parameters, settings)


def own_http_client(provider: Provider[Any]) -> object | None:
    """Return the HTTP client that a provider made for itself, if it was given none."""
    return provider._own_http_client


def literal_instructions(agent: AbstractAgent[Any, Any]) -> Iterator[str]:
    """Yield the instructions and system prompts that are text. No function of the agent is run."""
    if isinstance(agent, WrapperAgent):
        yield from literal_instructions(agent.wrapped)
    elif isinstance(agent, Agent):
        texts = [*(each.instruction for each in agent._instructions), *agent._system_prompts]
        yield from (text for text in texts if isinstance(text, str) and text.strip())


def source_of(tool: ToolsetTool[Any]) -> ToolsetTool[Any]:
    """Return a tool as its own toolset made it, before other toolsets wrapped it."""
    while isinstance(tool, _CombinedToolsetTool | _WrappedTool):
        tool = tool.source_tool
    return tool


def function_schema_of(tool: ToolsetTool[Any]) -> FunctionSchema | None:
    """Find what pydantic-ai knows about the user's function. Not every tool has one."""
    tool = source_of(tool)
    if isinstance(tool, FunctionToolsetTool) and inspect.ismethod(tool.call_func):
        owner = tool.call_func.__self__
        return owner if isinstance(owner, FunctionSchema) else None
    return None
