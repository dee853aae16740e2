"""One lasting event loop, in a thread, for all that is used without `async with`.

A notebook runs each cell in a new task, so nothing entered in one cell can be left in another; and
a provider's client dies with the loop that first used it. Both need a loop that outlives the call.
"""

import os
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup
from anyio.from_thread import BlockingPortal

from sandbox._host.concurrency import in_thread, task_group
from sandbox._host.errors import SandboxError

T = TypeVar("T")

_TICK = 0.1


class BackgroundLoop:
    tasks: TaskGroup
    """For code already on this loop to start tasks in."""

    def __init__(self) -> None:
        started: Future[BlockingPortal] = Future()
        self._thread = threading.Thread(
            target=anyio.run, args=[self._live, started], name="sandbox-loop", daemon=True
        )
        self._thread.start()
        self._portal = started.result()

    async def _live(self, started: Future[BlockingPortal]) -> None:
        async with BlockingPortal() as portal, anyio.create_task_group() as self.tasks:
            started.set_result(portal)
            await anyio.sleep_forever()

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def block_on(self, work: Callable[[], Awaitable[T]]) -> T:
        """Run `work` here and block until it ends. An interrupt cancels it, and waits for that."""
        if self.is_current:
            raise SandboxError(
                "a blocking call from an async function would stop the loop that has to serve it: "
                "use the `await` form here"
            )
        future, cancel = self._submit(work)
        try:
            wait([future])
        except BaseException:
            cancel()
            raise
        result: T = future.result()
        return result

    async def run(self, work: Callable[[], Awaitable[T]]) -> T:
        """Run `work` here and await it from any loop. Cancelling the wait cancels the work."""
        if self.is_current:
            return await work()
        future, cancel = self._submit(work)
        try:
            await interruptible(lambda: in_thread(lambda: wait([future])))
        except BaseException:
            with anyio.CancelScope(shield=True):
                await in_thread(cancel)
            raise
        result: T = future.result()
        return result

    def _submit(self, work: Callable[[], Awaitable[Any]]) -> tuple[Future[Any], Callable[[], None]]:
        # Cancelling the portal's own future would mark it done before the work had unwound.
        scope: Future[anyio.CancelScope] = Future()

        async def cancellable() -> Any:
            with anyio.CancelScope() as own:
                scope.set_result(own)
                return await work()

        def cancel() -> None:
            self._portal.call(scope.result().cancel)
            wait([future])

        future = self._portal.start_task_soon(cancellable)
        return future, cancel


async def interruptible(work: Callable[[], Awaitable[T]]) -> T:
    """ipykernel delivers an interrupt to a top-level `await` only when its loop next wakes."""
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


_lock = threading.Lock()
_loops: dict[int, BackgroundLoop] = {}


def background() -> BackgroundLoop:
    """This process's loop. A forked child has none of its parent's threads, so it gets its own."""
    with _lock:
        if os.getpid() not in _loops:
            _loops[os.getpid()] = BackgroundLoop()
        return _loops[os.getpid()]
