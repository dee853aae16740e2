"""Resumes a run that has paused in an orchestrator with no store."""

from collections.abc import Mapping
from typing import Any

from orchestrator._api.chat import Chat
from orchestrator._core.run import PausedRun
from orchestrator._core.runtime import Runtime
from orchestrator._records.errors import ConfigError
from orchestrator._spec.declarations.agent import AgentOrContract
from orchestrator._spec.declarations.contracts import BoundContract
from orchestrator._spec.reading.reader import class_of
from orchestrator._spec.settings import given_fields


def take_paused_run(
    runtime: Runtime, agent: AgentOrContract, id: str, inputs: Any, options: Mapping[str, Any]
) -> Chat:
    paused: PausedRun = runtime.paused_runs[id]
    run, mailbox, usage = paused
    name = class_of(agent.agent if isinstance(agent, BoundContract) else agent).__name__
    if name != mailbox.agent.spec.name:
        raise ConfigError(f"{id} is a conversation with {mailbox.agent.spec.name}, not with {name}")
    # Code that is written for a store passes some of them again, which is harmless.
    first = given_fields(run.options)
    changed = [key for key, value in options.items() if key not in first or first[key] != value]
    if changed or inputs:
        raise ConfigError(
            f"with no store, a paused run keeps the options that it began with: leave out "
            f"{', '.join(changed) or 'inputs'}"
        )
    del runtime.paused_runs[id]
    return Chat(run, mailbox, usage)
