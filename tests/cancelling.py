"""Cancels a call with asyncio's own `Task.cancel`, at each `await` in turn."""

import asyncio
import math
import types

import pytest


class Canceller:
    """Counts moments in every task that starts after it is installed, and cancels at chosen ones.

    Each `await` that suspends a task has two moments: when the task stops, and when what it waits
    for is ready but the task has not yet woken.
    """

    def __init__(self, times):
        self._times = times
        self._task = None
        self._moments_left = self._cancels = 0

    async def at_each_await(self, call, before=None, after=None):
        """Make the call again and again, cancelling it one moment later each time.

        `before` makes an argument for the call, and `after` is given it once the call is cancelled.
        This returns the result of the first call that ends before its moment comes.
        """
        moment = 0
        while True:
            arguments = [await before()] if before else []
            task = asyncio.create_task(self._make(call, arguments, moment))
            await asyncio.wait([task])
            if not self._cancels:
                assert moment > 0, "the call was never cancelled"
                return task.result()
            assert task.cancelled(), f"the cancellation at moment {moment} was lost: {task}"
            if after:
                await after(*arguments)
            moment += 1

    async def _make(self, call, arguments, moment):
        self._task, self._moments_left, self._cancels = asyncio.current_task(), moment, 0
        return await call(*arguments)

    def create_task(self, loop, coroutine, **options):
        async def watched():
            return await self._watch(coroutine)

        return asyncio.Task(watched(), loop=loop, **options)

    @types.coroutine
    def _watch(self, coroutine):
        resume, value = coroutine.send, None
        while True:
            try:
                awaited = resume(value)
            except StopIteration as stop:
                return stop.value
            asyncio.get_running_loop().call_soon(self._moment)
            if awaited is not None:
                awaited.add_done_callback(self._moment)
            try:
                resume, value = coroutine.send, (yield awaited)
            except BaseException as error:
                resume, value = coroutine.throw, error

    def _moment(self, _=None):
        self._moments_left -= 1
        if self._task and self._moments_left < 0 and self._cancels < self._times:
            self._cancels += self._task.cancel()


@pytest.fixture(params=[1, math.inf], ids=["once", "again and again"])
async def cancel(request):
    """A `Canceller`. In its second form it also cancels at every moment while the call unwinds."""
    canceller, loop = Canceller(request.param), asyncio.get_running_loop()
    loop.set_task_factory(canceller.create_task)
    yield canceller
    loop.set_task_factory(None)
