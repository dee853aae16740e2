from collections.abc import Callable, Mapping, Sequence
from typing import Any, Never, TypeAlias

from orchestrator._definitions.budget import Budget
from orchestrator._definitions.config import Config
from orchestrator._definitions.context import Context
from orchestrator._definitions.settings import Settings


class Agent:
    """Subclass this. The docstring is the agent's instruction.

    A model does the agent's work, unless it defines `handle(self, task)`, sync or async.
    If it defines `guard(self, code)`, that sees each snippet first, and denies it by returning a
    reason.
    """

    tools: Sequence[Any] = ()
    """Functions, under their own names; and objects, whose public methods go under the class's."""
    agents: Sequence["AgentLike | CallSite"] = ()
    """The only sub-agents that exist for this one."""
    returns: Any = None
    """The shape of the result. Without it, the result is text or whatever `finish` is given."""
    budget: Budget | None = None
    """Over all that it delegates in a turn."""
    config: Config | None = None


AgentLike: TypeAlias = Agent | type[Agent]
ContextSource: TypeAlias = Mapping[str, Any] | Callable[[Context], Mapping[str, Any]]


class CallSite(Settings, title="delegate_to"):
    agent: Any
    alias: str | None = None
    only: str | Sequence[str] | None = None
    exclude: str | Sequence[str] | None = None
    budget: Budget | None = None
    model: Any = None
    model_settings: Mapping[str, Any] | None = None
    context: ContextSource | None = None
    queue: str | None = None


def delegate_to(
    agent: AgentLike,
    *,
    alias: str | None = None,
    only: Sequence[str] | None = None,
    exclude: Sequence[str] | None = None,
    budget: Budget | None = None,
    model: Any = None,
    model_settings: Mapping[str, Any] | None = None,
    context: ContextSource | None = None,
    queue: str | None = None,
    **unknown: Never,
) -> CallSite:
    """List a sub-agent on the caller's terms. The sub-agent's class is not changed.

    `alias` renames it. `only` and `exclude` choose among its contracts, and close it to free-text
    tasks. `model` replaces its model and all that model's settings. `context` is laid over the
    caller's, and may be a function of it. `queue` has it run by a worker that serves that queue.
    """
    return CallSite(
        agent=agent,
        alias=alias,
        only=only,
        exclude=exclude,
        budget=budget,
        model=model,
        model_settings=model_settings,
        context=context,
        queue=queue,
        **unknown,
    )
