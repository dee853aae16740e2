"""Decides whether one more agent may start, by depth, by the tree's size and by the rate limit."""

import math
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager
from typing import TypeAlias

from orchestrator._core.tree.scope import Scope
from orchestrator._limits.rate_queues import Waiter
from orchestrator._records.errors import CancelCall
from orchestrator._records.reason import Reason
from orchestrator._records.trace import Node

Release: TypeAlias = Callable[[], None]
Admission: TypeAlias = Callable[[Scope], AbstractAsyncContextManager[Release]]
"""Admits an agent, which is then created inside the block. If the block fails, that is undone.

It gives the function to call once the agent has stopped.
"""


@asynccontextmanager
async def admit_new_agent(scope: Scope) -> AsyncIterator[Release]:
    _check_depth(scope)
    limiter = scope.run.rate_limiter
    with ExitStack() as undo:
        await scope.agent_counter.admit(scope.agent.max_tree_agents)
        undo.callback(scope.agent_counter.release)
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


def _waiter(scope: Scope) -> Waiter | None:
    """Describe an agent that is to start from this scope, if its rate limit lets it wait."""
    if not scope.run.rate_limiter.waits:
        return None
    # A budget's clock starts with the root's turn, so it would leave the root's wait unbounded.
    ledgers = scope.run.ledgers if scope.depth < 0 else []
    bounds = [bound for x in ledgers for bound in (x.budget.timeout, x.left("max_duration"))]
    return Waiter(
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
