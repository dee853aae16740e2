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
from orchestrator._spec.reading.attachments import NO_ATTACHMENTS, Attachments, with_attachments
from orchestrator._spec.reading.tasks import host_attachments, task_for
from sandbox import Changes
from sandbox.embedding import mounted_with

_Calls: TypeAlias = list[tuple[Target, Any]]


async def perform(
    run: Run,
    make_calls: Callable[[Delegator, _Calls, Attachments, Scope], Awaitable[Ok | Cancel]],
    pairs: Iterable[tuple[AgentOrContract, Any]],
) -> Ok | Cancel:
    name, pairs = make_calls.__name__, list(pairs)
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise ConfigError(f"{name} takes a list of pairs: [(Agent, task), ...]")
    calls, root = [(run.target(agent), task) for agent, task in pairs], run.root_scope()
    given = await _read_files(run, calls)

    async def traced() -> Ok | Cancel:
        with root.child("group", name) as scope:
            outcome = await make_calls(run.delegator, calls, given, scope)
            if not outcome.ok:
                scope.node.fail(outcome.reason.error, outcome.reason.message)
        return outcome

    return await run.perform(root, traced, ends_run=True)


async def parallel(
    delegator: Delegator, calls: _Calls, given: Attachments, scope: Scope
) -> Ok | Cancel:
    calls = [(target, await _task(target, task, given)) for target, task in calls]
    return combine(await delegator.call_all(calls, scope, None, lambda same: same))


async def pipeline(
    delegator: Delegator, calls: _Calls, given: Attachments, scope: Scope
) -> Ok | Cancel:
    outcome: Ok | Cancel = Ok(None)
    made: dict[str, bytes] = {}
    removed: set[str] = set()
    changes: dict[str, Changes] = {}
    for target, task in calls:
        task = task(outcome.value) if callable(task) else task
        outcome = await delegator.call(target, await _task(target, task, given), scope)
        made = _after(outcome, made)
        removed = removed.union(outcome.removed).difference(outcome.files)
        changes |= outcome.changes
        if given.files is not None:
            given = _with_changes(replace(given, files=_after(outcome, given.files)), outcome)
        if not outcome:
            break
    return replace(outcome, files=made, removed=sorted(removed), changes=changes)


def _after(outcome: Ok | Cancel, files: dict[str, bytes]) -> dict[str, bytes]:
    removed = set(outcome.removed)
    return {name: data for name, data in files.items() if name not in removed} | outcome.files


def _with_changes(given: Attachments, outcome: Ok | Cancel) -> Attachments:
    """Have each writable mount start from where a step has left it."""
    changed = outcome.changes
    files = {n: data for n, data in (given.files or {}).items() if n.split("/")[0] not in changed}
    mounts = dict(given.mounts)
    for name, changes in changed.items():
        mounts[name] = mounted_with(mounts[name], changes)
        files |= {f"{name}/{path}": data for path, data in changes.files.items()}
    return replace(given, files=files, mounts=mounts)


async def _read_files(run: Run, calls: _Calls) -> Attachments:
    """Read the files once for all the agents. It is an error if none of them could use files."""
    specs = sorted((target.spec for target, _ in calls), key=lambda spec: not spec.has_sandbox)
    return await host_attachments(specs[0], None, run.options.files) if specs else NO_ATTACHMENTS


async def _task(target: Target, task: Any, given: Attachments) -> Any:
    files = given.files if target.spec.has_sandbox else None
    own = await host_attachments(target.spec, None, files, given.mounts)
    return with_attachments(task_for(target, task), own)
