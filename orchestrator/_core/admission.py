"""Decides whether one more agent may start, by depth, by the tree's size and by the rate limit."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager
from typing import TypeAlias

from orchestrator._core.scope import Scope
from orchestrator._records.errors import CancelCall
from orchestrator._records.reason import Reason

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
        await scope.agent_counter.admit(scope.max_tree_agents)
        undo.callback(scope.agent_counter.release)
        await limiter.admit_agent()
        undo.callback(limiter.release_agent)
        yield limiter.release_agent
        undo.pop_all()


@asynccontextmanager
async def admit_restored_agent(scope: Scope) -> AsyncIterator[Release]:
    """Admit an agent that was counted when it first started, and now only counts as running."""
    _check_depth(scope)
    limiter = scope.run.rate_limiter
    # A call that has moved here from another process was running already, and must not be refused.
    await limiter.readmit_agent(regardless=bool(scope.host_call.id))
    try:
        yield limiter.release_agent
    except BaseException:
        limiter.release_agent()
        raise


def _check_depth(scope: Scope) -> None:
    if scope.max_depth is not None and scope.depth >= scope.max_depth:
        message = f"Delegation may go only {scope.max_depth} levels deep. Do this work yourself."
        reason = Reason("depth_exceeded", message, "max_depth", scope.max_depth, scope.depth)
        raise CancelCall(reason)
