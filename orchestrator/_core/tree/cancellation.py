"""Cancellation where a caller's cancel scope is not enough.

A cast or a long-lived agent is outside that scope, so it is aborted. And asyncio's `Task.cancel`
passes through anyio's shields, on which our code relies to give back what it holds, so that code
never runs in a task that the user can cancel in that way.
"""

import asyncio
import contextvars
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, Protocol, TypeAlias, TypeVar

import anyio
import anyio.lowlevel

from orchestrator._records.reason import Reason
from sandbox.embedding import task_group

Spawn: TypeAlias = Callable[[Callable[[], Coroutine[Any, Any, None]]], None]
"""Starts a task that the orchestrator owns, and that may outlive the current one."""

STOPPED = Reason("stopped", "The agent was stopped before it had finished.")


class Abortable(Protocol):
    def abort(self) -> None:
        """Cancel the work, and do not wait for it to unwind."""

    async def wait(self) -> None:
        """Wait until nothing of the work is left running."""


async def abort_all(work: Collection[Abortable]) -> None:
    """Abort everything before waiting for anything, so that none runs on while another unwinds."""
    if not work:
        return
    work = list(work)
    for item in work:
        item.abort()
    with anyio.CancelScope(shield=True):
        for item in work:
            await item.wait()


@asynccontextmanager
async def grace_period(seconds: float) -> AsyncIterator[None]:
    """Give the block this long to finish after a cancellation, which is then raised."""
    shield = anyio.CancelScope(shield=True)

    async def count_down_once_cancelled() -> None:
        try:
            await anyio.sleep_forever()
        finally:
            shield.deadline = anyio.current_time() + seconds

    async with task_group() as tasks:
        tasks.start_soon(count_down_once_cancelled)
        with shield:
            yield
        tasks.cancel_scope.cancel()
    await anyio.lowlevel.checkpoint_if_cancelled()


class Job:
    """One call that another task can abort, even before the call has started."""

    def __init__(self) -> None:
        self._cancel_scope = anyio.CancelScope()
        self._done = anyio.Event()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Do the call's work in this block. If the job is aborted, the block ends with no error."""
        try:
            with self._cancel_scope:
                yield
        finally:
            self.finish()

    def finish(self) -> None:
        self._done.set()

    @property
    def done(self) -> bool:
        return self._done.is_set()

    def abort(self) -> None:
        self._cancel_scope.cancel()

    async def wait(self) -> None:
        await self._done.wait()


T = TypeVar("T")

_UNSET = object()


async def in_own_task(work: Callable[[], Awaitable[T]]) -> T:
    """Await `work` in a child task, which shares this task's deadline and context variables.

    However often this task is cancelled, the child sees one anyio cancellation, and this does not
    return before the child has unwound.
    """
    if anyio.get_cancelled_exc_class() is not asyncio.CancelledError:
        return await work()  # trio has no cancellation that passes a shield
    results: list[T] = []
    errors: list[BaseException] = []
    context = contextvars.Context()

    async def child() -> None:
        nonlocal context
        try:
            results.append(await work())
        except BaseException as error:  # so that the caller gets it as it is, and not in a group
            errors.append(error)
        context = contextvars.copy_context()

    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(child)
    except asyncio.CancelledError:
        # A failure while the work unwound, such as that of its last save, must not be hidden.
        if not errors or isinstance(errors[0], asyncio.CancelledError):
            raise
    finally:
        for variable, value in context.items():
            if variable.get(_UNSET) is not value:
                variable.set(value)
    if results:
        return results[0]
    # There is no error either if the child itself was cancelled before its first step.
    raise errors.pop() if errors else asyncio.CancelledError


async def shielded(work: Callable[[], Awaitable[None]]) -> None:
    """Run `work` to its end. If asyncio cancels this task meanwhile, that is raised afterwards."""

    async def to_the_end() -> None:
        with anyio.CancelScope(shield=True):
            await work()

    with anyio.CancelScope(shield=True):
        await in_own_task(to_the_end)
