"""The keywords of a call that starts an agent."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

from pydantic import BeforeValidator

from orchestrator._spec.declarations.budget import Budget, RateLimit
from orchestrator._spec.declarations.config import (
    NOT_STORED,
    Config,
    HistoryProcessor,
    ModelOrName,
    NativeTool,
)
from orchestrator._spec.declarations.contracts import Narrowing
from orchestrator._spec.declarations.labels import checked_labels
from orchestrator._spec.declarations.native_tools import TOOLS_NOT_STORED
from orchestrator._spec.settings import Settings, given_fields
from sandbox import Mount


class RunOptions(TypedDict, total=False):
    """The keywords that `execute`, `start`, `run` and every other way to start an agent take.

    The first five apply to the whole run. The others apply only to the agent that is started, and
    those after `untrusted` are the fields of `Config`, which describes them.
    """

    context: Mapping[str, Any] | None
    """Values that tools read through a `Context` parameter. Models and snippets never see them."""
    budget: Budget | None
    """A limit on the whole run, including the root agent's own requests."""
    rate_limit: RateLimit | None
    """A limit that this run shares with all others that have the same key."""
    labels: Mapping[str, str] | None
    """Texts, such as `{"tenant": "acme"}`, that go on its spans, and by which a store lists it."""
    delegations: bool | Sequence[str]
    """The sub-agents and contracts that the agent may call, or `False` for none."""
    files: Mapping[str, bytes | Path | Mount] | None
    """Gives the agent a working folder, with these files, folders or mounts under these names."""
    untrusted: bool
    """Whether strangers can have written the task, its inputs or its files."""

    model: ModelOrName | None
    model_settings: Mapping[str, Any] | None
    language: Literal["lua", "python"] | None
    protocol: Literal["tools", "text"]
    tool_docs: Literal["full", "on_demand"]
    sandbox_timeout: float | None
    sandbox_memory: int | None
    sandbox_disk: int | None
    allow_imports: Sequence[str]
    isolation: Literal["kernel", "process"]
    binding_scope: Literal["iteration", "turn", "conversation"]
    max_iterations: int | None
    max_retries: int | None
    max_message_length: int | None
    max_sub_agents: int | None
    sub_agent_idle_timeout: float | None
    idle_timeout: float | None
    max_depth: int | None
    max_tree_agents: int | None
    max_tree_memory: int | None
    dataframes: bool
    vision: bool
    max_concurrent_calls: int
    sandbox_cpu: float | None
    setup: str | None
    modules: Mapping[str, str]
    compaction: bool
    context_window: int | None
    history_processor: HistoryProcessor | None
    answer_at_max_iterations: bool
    timezone: str
    native_tools: Sequence[NativeTool]


class CheckedOptions(Config, title="A start"):
    """`RunOptions` after validation."""

    context: Mapping[str, Any] | None = None
    budget: Budget | None = None
    rate_limit: RateLimit | None = None
    labels: Annotated[dict[str, str] | None, BeforeValidator(checked_labels)] = None
    delegations: Narrowing = True
    untrusted: bool = False
    files: Any = None
    """This is checked when the files are read."""

    def agent_settings(self) -> dict[str, Any]:
        """Return those that were given and that are settings of `Config`."""
        return {k: v for k, v in given_fields(self).items() if k in Config.model_fields}


def portable(settings: dict[str, Any]) -> dict[str, Any]:
    """Keep the settings that mean the same in another process, and that can hold no secret."""
    local = ("model", "model_settings", "context", "isolation", "files")
    if settings.get("history_processor") is not None:
        settings = settings | {"history_processor": NOT_STORED}
    if settings.get("native_tools"):
        settings = settings | {"native_tools": TOOLS_NOT_STORED}
    return {
        name: given_fields(value) if isinstance(value, Settings) else value
        for name, value in settings.items()
        if name not in local
    }
