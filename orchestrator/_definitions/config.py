import sys
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from orchestrator._definitions.settings import Count, Positive, Seconds, Settings
from sandbox import Limits
from sandbox._wire.bounds import MB


class Config(Settings):
    """An agent's settings. Only the fields that are given override the layer below.

    The layers are these defaults, `ORCHESTRATOR_MODEL`, the orchestrator's, the agent's, and last
    the keywords of the start. Times are seconds, and `None` lifts a limit.
    """

    model: Any = None
    """A pydantic-ai model name, such as `"openai:gpt-5.4"`, or a `Model`."""
    model_settings: Mapping[str, Any] | None = None
    language: Literal["lua", "python"] | None = "lua"
    """`None` for an agent that runs no code."""
    protocol: Literal["tools", "text"] = "tools"
    """`"text"` takes code from fenced blocks, for models without tool calls."""
    tool_docs: Literal["full", "on_demand"] = "full"
    """`"on_demand"` gives each tool one line of the prompt, and `help(name)` the rest."""
    sandbox_timeout: Seconds | None = Limits.timeout
    """For one snippet and all that it waits on."""
    sandbox_memory: Annotated[int, Field(ge=MB, lt=2**62)] | None = Limits.memory
    allow_imports: tuple[str, ...] = ()
    """Modules that Python snippets may import, beyond the standard ones."""
    isolation: Literal["kernel", "process"] = "kernel"
    binding_scope: Literal["iteration", "turn", "conversation"] = "turn"
    """How long variables live."""
    max_iterations: Positive | None = 10
    """Successful steps in a turn."""
    max_retries: Count | None = 3
    """Further tries after a failed step, in a row."""
    max_message_length: Positive | None = 40_000
    """Longer results are cut for the model. Variables stay whole."""
    max_sub_agents: Positive | None = 10
    """Long-lived sub-agents at once, and tasks in one `parallel`."""
    sub_agent_idle_timeout: Seconds | None = 1800
    """For the long-lived sub-agents that this agent starts; it overrides their `idle_timeout`."""
    idle_timeout: Seconds | None = None
    max_depth: Count | None = 4
    """Levels below the root."""
    max_tree_agents: Count | None = 1000
    """Sub-agents started in one turn of the root."""

    @field_validator("model")
    @classmethod
    def _check_model(cls, model: object) -> object:
        # Whoever has a Model has imported pydantic-ai, which is too slow to import just for this.
        models = sys.modules.get("pydantic_ai.models")
        if model is None or isinstance(model, str) or (models and isinstance(model, models.Model)):
            return model
        raise ValueError('give a name such as "openai:gpt-5.4", or a pydantic-ai Model')
