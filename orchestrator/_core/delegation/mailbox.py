"""A long-lived agent's queue of messages, and its lifetime."""

import math
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack

import anyio

from orchestrator._core.tree.cancellation import Job
from orchestrator._core.tree.protocols import RunningAgent
from orchestrator._records.bounds import MAX_QUEUED
from orchestrator._spec.reading.agent_spec import Target

_IDLE_SECONDS_BEFORE_PARKING = 1


class Mailbox:
    """Makes the senders of messages wait in order, and closes the agent when it stops or expires.

    The mailbox runs no turn itself. Each runs in its sender's task, under the sender's deadline.
    """

    def __init__(self, agent: RunningAgent, target: Target, idle_timeout: float | None) -> None:
        self.agent = agent
        self.target = target
        self.stopped = False
        self.expired = False
        """Whether it stopped because it had been idle for too long."""
        self._idle_timeout = math.inf if idle_timeout is None else idle_timeout
        self._lifetime = anyio.CancelScope()
        self._until_parking = anyio.CancelScope()
        self._queue: dict[Job, anyio.Event] = {}
        """The messages in order. Each one's event is set when it is first."""
        self._closed = anyio.Event()
        self._restart_idle_clock()

    async def serve(self, on_close: Callable[[], Awaitable[None]]) -> None:
        """Park the agent whenever it is idle, and close it at the end. This needs its own task."""
        try:
            with self._lifetime:
                while True:
                    with self._until_parking:
                        await anyio.sleep_forever()
                    self._until_parking = anyio.CancelScope()
                    await self.agent.park()
            self.expired = not self.stopped
            self.stop()
            await self.drain()
        finally:
            self.abort()
            with anyio.CancelScope(shield=True):
                await self.drain()
                # Each step happens, last first, even if one fails, or a waiter would wait for ever.
                async with AsyncExitStack() as closing:
                    closing.callback(self._closed.set)
                    closing.push_async_callback(on_close)
                    closing.push_async_callback(self.agent.aclose)

    @property
    def running(self) -> bool:
        """Whether it takes messages, or has been stopped and is finishing its last turn."""
        return not self.stopped or self.busy

    @property
    def busy(self) -> bool:
        return bool(self._queue)

    @property
    def full(self) -> bool:
        return len(self._queue) > MAX_QUEUED

    def post(self) -> Job:
        """Add a job to the end of the queue. The caller must `remove` it afterwards."""
        job = Job()
        self._queue[job] = anyio.Event()
        self._lifetime.deadline = self._until_parking.deadline = math.inf
        self._advance()
        return job

    async def wait_until_first(self, job: Job) -> None:
        await self._queue[job].wait()

    def remove(self, job: Job) -> None:
        del self._queue[job]
        self._advance()

    def set_paused(self, is_paused: bool) -> None:
        self.agent.set_paused(is_paused)
        if not self._queue:
            self._restart_idle_clock()

    def stop(self) -> None:
        """Let the running turn finish, and drop the other messages."""
        self.stopped = True
        self._lifetime.cancel()
        for job in list(self._queue)[1:]:
            job.abort()

    def abort(self) -> None:
        """Stop, and cancel the running turn too."""
        self.stop()
        for job in self._queue:
            job.abort()

    async def wait(self) -> None:
        await self._closed.wait()

    def _advance(self) -> None:
        if self._queue:
            next(iter(self._queue.values())).set()
        else:
            self._restart_idle_clock()
            self._until_parking.deadline = anyio.current_time() + _IDLE_SECONDS_BEFORE_PARKING

    def _restart_idle_clock(self) -> None:
        idle_timeout = math.inf if self.agent.is_paused else self._idle_timeout
        self._lifetime.deadline = anyio.current_time() + idle_timeout

    async def drain(self) -> None:
        """Wait until the messages that are in the queue now have had their turns."""
        for job in list(self._queue):
            await job.wait()
