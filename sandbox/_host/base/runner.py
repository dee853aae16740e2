"""Chooses the event loop for an object that can be used with or without `async with`.

Without `async with`, work runs on one background loop that lasts as long as the process. There are
two reasons to have a loop that outlives each call. A notebook runs each cell in a new task, so an
async context that is entered in one cell cannot be exited in another. And a model provider's client
stops working when the loop that first used it closes.
"""

import asyncio
import logging
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, Generic, TypeVar

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup
from anyio.from_thread import BlockingPortal

from sandbox._host.base.concurrency import run_in_thread, task_group
from sandbox._host.base.errors import SandboxError, SandboxUnavailable
from sandbox._host.base.per_process import PerProcess

T = TypeVar("T")

_TICK = 0.1
_logger = logging.getLogger("sandbox")


class Runner:
    """Runs async work on the caller's event loop, or on the process's one background loop.

    Attributes:
        on_callers_loop: Whether `run` uses the caller's loop. It starts as False. Set it to True
            for as long as your object is inside `async with`.
    """

    def __init__(self) -> None:
        self.on_callers_loop = False

    async def run(self, work: Callable[[], Awaitable[T]]) -> T:
        """Run `work` on the loop that `on_callers_loop` selects, and return its result.

        Args:
            work: An async function with no parameters. It is cancelled if this call is, and any
                exception that it raises is raised here.
        """
        if self.on_callers_loop:
            return await _interruptible(work)
        return await _background_loop.get().run(work)

    @staticmethod
    def block_on(work: Callable[[], Awaitable[T]]) -> T:
        """Run `work` on the background loop, block until it ends, and return its result.

        A `KeyboardInterrupt` cancels the work, and is raised once the work has unwound.

        Args:
            work: An async function with no parameters. Any exception that it raises is raised here.

        Raises:
            SandboxError: The caller is on the background loop, which would then wait for itself.
        """
        if (loop := _background_loop.get()).is_current:
            raise SandboxError(
                "a blocking call from an async function would stop the loop that has to serve it: "
                "use the `await` form here"
            )
        job = _Job(work, loop.portal)
        loop.portal.start_task_soon(job.run)
        try:
            # A Ctrl-C that comes just as the wait begins is raised only when that wait ends.
            while not wait([job.future], _TICK).done:
                pass
        except BaseException:
            job.cancel()
            raise
        return job.future.result()

    @staticmethod
    def start_soon(work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Start a task on the background loop, and return without waiting for it.

        Call this only from code that is already running on that loop.

        Args:
            work: An async function with no parameters. An exception that escapes it is logged to
                the logger `sandbox`, and ends only this task.
        """

        async def contained() -> None:
            try:
                await work()
            except GeneratorExit:
                raise
            except BaseException:  # even a stray cancellation would end every other task
                _logger.exception("a background task failed")

        _background_loop.get().tasks.start_soon(contained)


class _BackgroundLoop:
    tasks: TaskGroup

    def __init__(self) -> None:
        started: Future[BlockingPortal] = Future()
        try:
            loop = asyncio.new_event_loop()
            self._thread = threading.Thread(
                target=self._run_for_ever, args=[loop, started], name="sandbox-loop", daemon=True
            )
            self._thread.start()
            self.portal = started.result()
        except (OSError, RuntimeError) as error:
            raise SandboxUnavailable(f"cannot start the background loop: {error}") from error

    def _run_for_ever(
        self, loop: asyncio.AbstractEventLoop, started: Future[BlockingPortal]
    ) -> None:
        serving = loop.create_task(self._serve(started))
        try:
            while True:
                # asyncio leaves the loop if any task raises one of these. When the loop resumes,
                # the exception reaches whoever awaits that task.
                with suppress(SystemExit, KeyboardInterrupt):
                    loop.run_until_complete(serving)
        except Exception as error:
            loop.close()
            started.set_exception(error)

    async def _serve(self, started: Future[BlockingPortal]) -> None:
        async with BlockingPortal() as portal, anyio.create_task_group() as self.tasks:
            started.set_result(portal)
            await anyio.sleep_forever()

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    async def run(self, work: Callable[[], Awaitable[T]]) -> T:
        if self.is_current:
            return await work()
        job = _Job(work, self.portal)
        self.portal.start_task_soon(job.run)
        try:
            await _interruptible(lambda: run_in_thread(lambda: wait([job.future])))
        except BaseException:
            with anyio.CancelScope(shield=True):
                try:
                    await run_in_thread(job.cancel)
                except SandboxUnavailable:  # with no thread to wait in, this loop has to wait
                    job.cancel()
            raise
        return job.future.result()


class _Job(Generic[T]):
    """Work on the background loop, which another thread can wait for or cancel.

    The portal's own future would not do. Cancelling it would mark it done before the work had
    unwound, and the portal ends if one of its tasks raises anything but an `Exception`.
    """

    def __init__(self, work: Callable[[], Awaitable[T]], portal: BlockingPortal) -> None:
        self.future: Future[T] = Future()
        self._work = work
        self._portal = portal
        self._scope: Future[anyio.CancelScope] = Future()

    async def run(self) -> None:
        with anyio.CancelScope() as scope:
            self._scope.set_result(scope)
            try:
                self.future.set_result(await self._work())
            except BaseException as error:
                self.future.set_exception(error)

    def cancel(self) -> None:
        self._portal.call(self._scope.result().cancel)
        wait([self.future])


async def _interruptible(work: Callable[[], Awaitable[T]]) -> T:
    """Run `work`. In a notebook, also wake the event loop regularly so that an interrupt arrives.

    ipykernel delivers an interrupt to a top-level `await` only when its loop next wakes.
    """
    kernels = sys.modules.get("ipykernel.kernelbase")
    if not (kernels and kernels.Kernel.initialized()):
        return await work()

    async def tick() -> None:
        while True:
            await anyio.sleep(_TICK)

    async with task_group() as tasks:
        tasks.start_soon(tick)
        result = await work()
        tasks.cancel_scope.cancel()
    await anyio.lowlevel.checkpoint_if_cancelled()
    return result


_background_loop = PerProcess(_BackgroundLoop)
