"""Ends work that no cancel scope of its caller holds, such as a cast or a long-lived agent."""

from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, Protocol, TypeAlias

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
