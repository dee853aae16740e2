"""The steps of every call to an agent: its approval, admission, creation, turn and report."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    ExitStack,
    asynccontextmanager,
    contextmanager,
    nullcontext,
)
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import anyio

from orchestrator._core.tree.approvals import begin_call, require_approval
from orchestrator._core.tree.call_records import CallRecords
from orchestrator._core.tree.cancellation import abort_all
from orchestrator._core.tree.corrections import corrected
from orchestrator._core.tree.protocols import AgentFactory, RunningAgent
from orchestrator._core.tree.scope import Scope
from orchestrator._limits.rate_queues import QueuedWork
from orchestrator._limits.tree_limits import AGENTS, TraceMemory
from orchestrator._limits.turn_budgets import Reservation
from orchestrator._records.errors import CancelCall, OrchestratorError, Paused
from orchestrator._records.outcome import Cancel, Ok
from orchestrator._records.reason import Reason
from orchestrator._records.text import as_text
from orchestrator._records.trace import INTERRUPTED, PREVIEW_LENGTH, WITHHELD, Node
from orchestrator._spec.reading.agent_spec import Target
from orchestrator._spec.reading.attachments import attached
from orchestrator._spec.reading.tasks import task_by_name
from orchestrator._spec.validation.choices import choices_in, is_among
from sandbox.embedding import to_plain

NOT_REPEATED = Reason(
    INTERRUPTED,
    "The agent's process died, or fell silent, while the agent was at work. It was not run again, "
    "since it may already have had effects.",
)
_NO_DETAILS = "The agent has read untrusted data, so the details are withheld."
Release: TypeAlias = Callable[[], None]
Admission: TypeAlias = Callable[[Scope], AbstractAsyncContextManager[Release]]
"""Admits an agent, which is then created inside the block. If the block fails, that is undone.

It gives the function to call once the agent has stopped.
"""


async def approve_call(
    target: Target, task: Any, scope: Scope, records: CallRecords
) -> tuple[Any, Callable[[], Awaitable[None]] | None]:
    """Wait for approval, if an agent makes the call and it needs that. The host needs none.

    Returns:
        The task, with any corrections. And if a person has approved a turn that has yet to begin,
        the function that must be awaited before it does.
    """
    record, rules = records.get(scope.call_id), target.approval_rules
    if scope.depth < 0 or scope.answers_the_host or record.agent or not (rules or record.shown):
        return task, None
    show = partial(_shown, target)
    if not await require_approval(rules, partial(show, task), scope, records):
        return task, None
    task, changes = await corrected(task, partial(_amended, target), show, scope, records)
    return task, partial(begin_call, scope, records, approved=True, **changes)


def _amended(target: Target, task: Any, changes: dict[str, Any]) -> Any:
    given = attached(task)
    if "attachments" in changes and given.attachments.description:
        raise TypeError("its inputs and files cannot be changed")
    if not target.contract:
        return replace(given, task=changes.get("task", given.task))
    values = to_plain(dict(given.task), dataframes=True) | changes
    return replace(given, task=target.bind([], values))


def _shown(target: Target, task: Any) -> dict[str, Any]:
    description = attached(task).attachments.description
    return task_by_name(target, task) | ({"attachments": description} if description else {})


@asynccontextmanager
async def admit_new_agent(scope: Scope) -> AsyncIterator[Release]:
    _check_depth(scope)
    limiter = scope.run.rate_limiter
    with ExitStack() as undo:
        await scope.turn_counter.admit_agent(scope.agent.max_tree_agents)
        undo.callback(scope.turn_counter.release, AGENTS)
        # A long-lived agent has no node until its first turn, so its scope here is its caller's.
        called_at = scope.node.started if _is_unstarted_call(scope) else math.inf
        await limiter.admit_agent(_waiter(scope), called_at)
        undo.callback(limiter.release_agent)
        yield limiter.release_agent
        undo.pop_all()


@asynccontextmanager
async def admit_restored_agent(scope: Scope) -> AsyncIterator[Release]:
    """Admit an agent that was counted when it first started, and now only counts as running."""
    _check_depth(scope)
    limiter = scope.run.rate_limiter
    # A restored sub-agent does not wait, because no deadline covers it and its siblings stay alive.
    waiter = _waiter(scope) if scope.depth < 0 else None
    # A call that has moved here from another process was running already, and must not be refused.
    await limiter.readmit_agent(waiter, regardless=bool(scope.host_call.id))
    try:
        yield limiter.release_agent
    except BaseException:
        limiter.release_agent()
        raise


def _waiter(scope: Scope) -> QueuedWork | None:
    """Describe an agent that is to start from this scope, if its rate limit lets it wait."""
    if not scope.run.rate_limiter.waits:
        return None
    # A budget's clock starts with the root's turn, so it would leave the root's wait unbounded.
    ledgers = scope.run.ledgers if scope.depth < 0 else []
    bounds = [bound for x in ledgers for bound in (x.budget.timeout, x.left("max_duration"))]
    return QueuedWork(
        scope.node.details,
        scope.most_time_left,
        timeout=min((bound for bound in bounds if bound is not None), default=math.inf),
        callers=tuple(_agents_above(scope)),
        depth=scope.depth + 1,
    )


def _agents_above(scope: Scope) -> Iterator[str]:
    """Yield the id of each agent whose turn is under way at this scope or above it."""
    node: Node | None = scope.node
    while node:
        if node.status == "running" and "conversation" in node.details:
            yield node.details["conversation"]
        node = node.parent


def _is_unstarted_call(scope: Scope) -> bool:
    return scope.node.kind == "agent" and "conversation" not in scope.node.details


def _check_depth(scope: Scope) -> None:
    if scope.agent.max_depth is not None and scope.depth >= scope.agent.max_depth:
        message = (
            f"Delegation may go only {scope.agent.max_depth} levels deep. Do this work yourself."
        )
        reason = Reason("depth_exceeded", message, "max_depth", scope.agent.max_depth, scope.depth)
        raise CancelCall(reason)


def create_agent(
    agents: AgentFactory,
    target: Target,
    caller: Scope,
    *,
    long_lived: bool,
    stored_id: str | None = None,
) -> RunningAgent:
    """Create an agent. This runs the user's code: its `__init__`, and a `context` function."""
    try:
        added = target.callee.context
        if callable(added):
            with caller.user_context() as context:
                added = added(context)
        values = {**caller.context, **added} if added else caller.context
        return agents.create_agent(target, stored_id, values, caller, long_lived)
    except OrchestratorError:
        raise
    except Exception as error:
        reason = Reason.raised("failed", f"{target.name} could not start", error)
        raise CancelCall(reason) from error


async def take_turn(
    agents: AgentFactory,
    agent: RunningAgent,
    task: Any,
    reservation: Reservation,
    scope: Scope,
    records: CallRecords,
) -> Ok:
    """Run one turn of an agent, under the budgets in which it has been reserved."""
    resumption = scope.host_call.resumption
    is_highest = resumption.request and scope.answers_the_host
    with (
        _recording(agent, reservation, scope, records),
        resumption.guard(),
        _under_budgets(agents, agent, reservation, scope),
    ):
        async with resumption.shielding() if is_highest else nullcontext():
            try:
                scope.enter_agent(agent)
                value = await agent.take_turn(task, scope)
            except CancelCall:
                raise
            except BaseException as error:  # a deadline, a cancellation, or the end of the run
                if isinstance(error, Exception):  # the models above may be told its message
                    _expose_caller(scope)
                await abort_all(scope.background)
                raise
    scope.node.result = as_text(value, PREVIEW_LENGTH)
    return Ok(value, **scope.outcome_fields)


@contextmanager
def _recording(
    agent: RunningAgent, reservation: Reservation, scope: Scope, records: CallRecords
) -> Iterator[None]:
    """Keep the record of a turn's call up to date."""
    id, started, resumption = scope.call_id, anyio.current_time(), scope.host_call.resumption
    scope.is_resumed = bool(records.get(id).agent)
    records.update(id, agent=agent.id)
    try:
        yield
    except Paused:
        if not resumption.is_withdrawn:
            seconds = anyio.current_time() - max(started, resumption.closed_at)
            records.update(id, seconds=reservation.seconds_used + seconds)
        raise
    except CancelCall:
        records.update(id, ended=True)
        raise
    except BaseException:
        records.drop(id)
        raise
    records.update(id, ended=True)


@contextmanager
def _under_budgets(
    agents: AgentFactory, agent: RunningAgent, reservation: Reservation, scope: Scope
) -> Iterator[None]:
    scope.ledgers += tuple(reservation.ledgers)
    scope.node.details["conversation"] = agent.id
    if scope.answers_the_host:
        scope.node.details |= scope.host_call.details
    if scope.depth < 0:
        scope.turn_counter = agents.begin_tree(agent, scope.turn_id)
    own_trace = None if scope.trace_memory else TraceMemory(agent.memory)
    scope.trace_memory = scope.trace_memory or own_trace
    with (
        reservation.timing(scope.host_call.resumption.holding_deadline),
        own_trace or nullcontext(),
    ):
        try:
            yield
        finally:
            scope.show_budgets(reservation.ledgers)


def reported(outcome: Ok | Cancel, turn: Scope) -> Ok | Cancel:
    """Expose the caller of `turn`. If its answer is only a choice, pass on that alone instead."""
    if not turn.exposure or outcome.pending:
        return outcome
    assert turn.parent
    returns, is_new = turn.agent.returns, turn.parent.exposure.lacks(turn.exposure.sources)
    if is_new and turn.depth > 0 and returns and (choices := choices_in(returns.json)) is not None:
        turn.node.details[WITHHELD] = True
        if not outcome.ok:
            return Cancel(Reason(outcome.reason.error, _NO_DETAILS), trace=outcome.trace)
        if is_among(outcome.value, choices):  # a schema may allow further keys
            return replace(outcome, files={}, removed=[])
    _expose_caller(turn)
    return outcome


def _expose_caller(turn: Scope) -> None:
    assert turn.parent
    turn.parent.exposure.add(turn.exposure.sources)
    turn.node.details.pop(WITHHELD, None)
