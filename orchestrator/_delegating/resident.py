"""A long-lived agent: its queue of messages, and its lifetime."""

import math
from collections.abc import Awaitable, Callable

import anyio

from orchestrator._definitions.outcome import Outcome
from orchestrator._definitions.plan import Target
from orchestrator._delegating.jobs import Job
from orchestrator._delegating.protocols import Callee

MAX_QUEUED = 100
_SECONDS_TO_REST = 1


class Resident:
    """Each turn runs in its sender's task, and so under the sender's deadline. This only makes the
    senders take turns.
    """

    def __init__(self, callee: Callee, target: Target, idle_timeout: float | None) -> None:
        self.callee = callee
        self.target = target
        self.retired = False
        self.expired = False
        """Whether it was idleness that retired it."""
        self._idle_timeout = math.inf if idle_timeout is None else idle_timeout
        self._lifetime = anyio.CancelScope(deadline=anyio.current_time() + self._idle_timeout)
        self._wakeful = anyio.CancelScope()
        self._queue: dict[Job, anyio.Event] = {}
        self._closed = anyio.Event()

    async def live(self, on_end: Callable[[], None]) -> None:
        try:
            with self._lifetime:
                while True:
                    with self._wakeful:
                        await anyio.sleep_forever()
                    self._wakeful = anyio.CancelScope()
                    await self.callee.rest()
            self.expired = not self.retired
            self.stop()
            await self._drain()
        finally:
            self.abort()
            with anyio.CancelScope(shield=True):
                await self._drain()
                await self.callee.close()
            on_end()
            self._closed.set()

    @property
    def running(self) -> bool:
        """Still true after `stop`, while its last turn finishes."""
        return not self.retired or self.busy

    @property
    def busy(self) -> bool:
        return bool(self._queue)

    @property
    def full(self) -> bool:
        return len(self._queue) > MAX_QUEUED

    def post(self) -> Job:
        """Take the next place in the queue. It must then be passed to `deliver`."""
        job = Job()
        self._queue[job] = anyio.Event()
        self._lifetime.deadline = self._wakeful.deadline = math.inf
        self._advance()
        return job

    async def deliver(self, job: Job, turn: Callable[[], Awaitable[Outcome]]) -> Outcome:
        async def in_order() -> Outcome:
            await self._queue[job].wait()
            return await turn()

        try:
            return await job.run(in_order)
        finally:
            del self._queue[job]
            self._advance()

    def stop(self) -> None:
        """Let the running turn finish, and drop the rest."""
        self.retired = True
        self._lifetime.cancel()
        for job in list(self._queue)[1:]:
            job.abort()

    def abort(self) -> None:
        self.stop()
        for job in self._queue:
            job.abort()

    async def wait(self) -> None:
        await self._closed.wait()

    def _advance(self) -> None:
        if self._queue:
            next(iter(self._queue.values())).set()
        else:
            self._lifetime.deadline = anyio.current_time() + self._idle_timeout
            self._wakeful.deadline = anyio.current_time() + _SECONDS_TO_REST

    async def _drain(self) -> None:
        for job in list(self._queue):
            await job.wait()
