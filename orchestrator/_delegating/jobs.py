"""Work that can be ended from outside the task that does it."""

from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Protocol

import anyio

from orchestrator._definitions.errors import Refusal
from orchestrator._definitions.outcome import Cancel, Outcome
from orchestrator._definitions.reason import Reason

STOPPED = Reason("stopped", "The agent was stopped before it had finished.")


class Work(Protocol):
    def abort(self) -> None: ...

    async def wait(self) -> None:
        """Until nothing of it is left running."""


async def end_all(work: Collection[Work]) -> None:
    """Abort everything first, so that nothing runs on while something else unwinds."""
    if not work:
        return
    work = list(work)
    for item in work:
        item.abort()
    with anyio.CancelScope(shield=True):
        for item in work:
            await item.wait()


class Job:
    """One call. It can be aborted even before it runs."""

    def __init__(self) -> None:
        self._scope = anyio.CancelScope()
        self._done = anyio.Event()

    async def run(self, work: Callable[[], Awaitable[Outcome]]) -> Outcome:
        try:
            with self._scope:
                return await work()
            return Cancel(STOPPED)
        finally:
            self.finish()

    def finish(self) -> None:
        self._done.set()

    @property
    def done(self) -> bool:
        return self._done.is_set()

    def abort(self) -> None:
        self._scope.cancel()

    async def wait(self) -> None:
        await self._done.wait()


class Deadline:
    """One timeout over several calls. Each enforces it itself, so that its trace shows it."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._at = anyio.current_time() + seconds

    @contextmanager
    def enforced(self) -> Iterator[None]:
        if anyio.current_time() < self._at:
            with anyio.move_on_at(self._at) as scope:
                yield
            if not scope.cancelled_caught:
                return
        message = f"The call ran past the timeout of {self._seconds:g} s, and was stopped."
        raise Refusal(Reason("timeout", message, "timeout", self._seconds, self._seconds))
