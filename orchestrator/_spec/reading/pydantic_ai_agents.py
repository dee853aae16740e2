"""Lets a `pydantic_ai.Agent` stand in an agent's `agents`."""

import inspect
import sys
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from orchestrator._records.errors import ConfigError
from orchestrator._spec.declarations.agent import Agent, CallSite
from orchestrator._spec.declarations.config import Config
from orchestrator._spec.validation.schema import schema_of

if TYPE_CHECKING:
    from pydantic_ai.agent import AbstractAgent

DEPS = "deps"
"""The key under which a context holds what pydantic-ai calls `deps`."""
CHOSEN_BY_CAPABILITY = "(chosen by a capability)"
"""Stands in a `Config` for a model that is not known until the pydantic-ai agent runs."""
NO_DESCRIPTION = "An agent that works on a task, and gives its answer."


class PydanticAIAgent(Agent):
    """The base of the classes that `as_agent` makes. Each describes one pydantic-ai agent."""

    wrapped: ClassVar["AbstractAgent[Any, Any]"]
    config: Config


def is_pydantic_ai_agent(value: object) -> bool:
    # A program that has one has imported pydantic-ai, so there is no need to import it here.
    module = sys.modules.get("pydantic_ai.agent.abstract")
    return module is not None and isinstance(value, module.AbstractAgent)


def as_agent(entry: Any) -> Any:
    """Return the agent that stands for a pydantic-ai agent. Anything else is returned as it is.

    In a `delegate_to(...)`, the agent is replaced and the options are kept.
    """
    if isinstance(entry, CallSite) and is_pydantic_ai_agent(entry.agent):
        return entry.model_copy(update={"agent": _class_for(entry.agent, entry.alias)})
    return _class_for(entry, None) if is_pydantic_ai_agent(entry) else entry


def _class_for(agent: "AbstractAgent[Any, Any]", alias: str | None) -> type[PydanticAIAgent]:
    if not (name := agent.name or alias):
        raise ConfigError(
            "a pydantic-ai agent in `agents` needs a name that snippets can call it by: write "
            'pydantic_ai.Agent(..., name="Writer"), or list it as delegate_to(..., alias="Writer")'
        )
    members = {
        "__doc__": _description(agent),
        "wrapped": agent,
        "returns": _result_type(agent),
        "config": _config(agent),
    }
    return type(name, (PydanticAIAgent,), members)


def _description(agent: "AbstractAgent[Any, Any]") -> str:
    """Say what the agent is for. A caller's model is shown the first paragraph of this."""
    description = inspect.cleandoc(agent.description or "")
    return "\n".join(filter(str.strip, description.splitlines())) or NO_DESCRIPTION


def _innermost(agent: "AbstractAgent[Any, Any]") -> "AbstractAgent[Any, Any]":
    from pydantic_ai.agent import WrapperAgent

    return _innermost(agent.wrapped) if isinstance(agent, WrapperAgent) else agent


def _config(agent: "AbstractAgent[Any, Any]") -> Config:
    settings: dict[str, Any] = {"language": None}
    capability = agent.root_capability
    resolves_name = isinstance(agent.model, str) and capability.has_resolve_model_id
    if resolves_name or capability.get_model() is not None:
        settings["model"] = CHOSEN_BY_CAPABILITY
    elif agent.model is not None:
        settings["model"] = agent.model
    if isinstance(own := getattr(_innermost(agent), "model_settings", None), Mapping):
        settings["model_settings"] = own
    return Config(**settings)


def _result_type(agent: "AbstractAgent[Any, Any]") -> Any:
    """Return the type of the agent's output, or `None` if that is text or cannot be described."""
    from pydantic_ai import DeferredToolRequests

    try:
        hints = [hint for hint in _types_in(agent.output_type) if hint is not DeferredToolRequests]
        if Any in hints or hints == [str]:
            return None
        union: Any = typing.Union[tuple(hints)]  # noqa: UP007
        schema_of(union, "output_type")
    except (ConfigError, NameError):  # an output function may return any object
        return None
    return union


def _types_in(output: Any) -> Iterator[Any]:
    from pydantic_ai import NativeOutput, PromptedOutput, TextOutput, ToolOutput

    if isinstance(output, Sequence):
        for each in output:
            yield from _types_in(each)
    elif isinstance(output, NativeOutput | PromptedOutput):
        yield from _types_in(output.outputs)
    elif isinstance(output, ToolOutput):
        yield from _types_in(output.output)
    elif isinstance(output, TextOutput):
        yield from _types_in(output.output_function)
    elif inspect.isroutine(output):
        yield from _types_in(typing.get_type_hints(output, include_extras=True).get("return", Any))
    elif typing.get_origin(output) in (typing.Union, type(int | str)):
        yield from typing.get_args(output)
    else:
        yield output
