"""The host's `parallel` and `pipeline`: several calls under one node of the trace."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from typing import Any, TypeAlias

from orchestrator._core.delegation.delegator import Delegator
from orchestrator._core.run import Run
from orchestrator._core.tree.scope import Scope
from orchestrator._records.errors import ConfigError
from orchestrator._records.outcome import Cancel, Ok, combine
from orchestrator._spec.declarations.agent import AgentOrContract
from orchestrator._spec.reading.agent_spec import Target
from orchestrator._spec.reading.attachments import with_attachments
from orchestrator._spec.reading.tasks import host_attachments, task_for

_Calls: TypeAlias = list[tuple[Target, Any]]
_Files: TypeAlias = dict[str, bytes] | None


async def perform(
    run: Run,
    make_calls: Callable[[Delegator, _Calls, _Files, Scope], Awaitable[Ok | Cancel]],
    pairs: Iterable[tuple[AgentOrContract, Any]],
) -> Ok | Cancel:
    name, pairs = make_calls.__name__, list(pairs)
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise ConfigError(f"{name} takes a list of pairs: [(Agent, task), ...]")
    calls, root = [(run.target(agent), task) for agent, task in pairs], run.root_scope()
    files = await _read_files(run, calls)

    async def traced() -> Ok | Cancel:
        with root.child("group", name) as scope:
            outcome = await make_calls(run.delegator, calls, files, scope)
            if not outcome.ok:
                scope.node.fail(outcome.reason.error, outcome.reason.message)
        return outcome

    return await run.perform(root, traced, ends_run=True)


async def parallel(delegator: Delegator, calls: _Calls, files: _Files, scope: Scope) -> Ok | Cancel:
    calls = [(target, await _task(target, task, files)) for target, task in calls]
    return combine(await delegator.call_all(calls, scope, None, lambda same: same))


async def pipeline(delegator: Delegator, calls: _Calls, files: _Files, scope: Scope) -> Ok | Cancel:
    outcome: Ok | Cancel = Ok(None)
    made: dict[str, bytes] = {}
    for target, task in calls:
        task = task(outcome.value) if callable(task) else task
        task = await _task(target, task, None if files is None else files | made)
        outcome = await delegator.call(target, task, scope)
        made |= outcome.files
        if not outcome:
            break
    return replace(outcome, files=made)


async def _read_files(run: Run, calls: _Calls) -> _Files:
    """Read the files once for all the agents. It is an error if none of them could use files."""
    specs = sorted((target.spec for target, _ in calls), key=lambda spec: not spec.has_sandbox)
    return (await host_attachments(specs[0], None, run.options.files)).files if specs else None


async def _task(target: Target, task: Any, files: _Files) -> Any:
    given = await host_attachments(target.spec, None, files if target.spec.has_sandbox else None)
    return with_attachments(task_for(target, task), given)
