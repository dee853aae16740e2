"""Task groups, threads and slots, for the cases in which anyio's own do not suit a sandbox.

A slot bounds how many calls run at once. It counts those whose threads outlive a cancellation too.
"""

import asyncio
import inspect
import math
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor, Future
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from functools import partial
from types import FunctionType
from typing import Any, TypeVar

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup

from sandbox._host.base.threads import threads

_POLL_INTERVAL = 0.002
T = TypeVar("T")


class _Slot:
    """Goes back to its semaphore when its task, and every thread that was left running, is done."""

    def __init__(self, semaphore: threading.Semaphore) -> None:
        self.semaphore = semaphore
        self.users = 1
        self._lock = threading.Lock()

    def keep_until(self, thread: Future[Any]) -> None:
        with self._lock:
            if not self.users:
                return
            self.users += 1
        thread.add_done_callback(self.leave)

    def leave(self, *_: object) -> None:
        with self._lock:
            self.users -= 1
            if not self.users:
                self.semaphore.release()


_held: ContextVar[tuple[_Slot, ...]] = ContextVar("slots", default=())


@asynccontextmanager
async def holding_a_slot(semaphore: threading.Semaphore) -> AsyncIterator[None]:
    """Take a slot for the length of the block, and of any thread that the block leaves running."""
    await anyio.lowlevel.checkpoint_if_cancelled()
    # This polls, because another thread may free the slot. Callers make sure that it is rare.
    while not semaphore.acquire(blocking=False):
        await anyio.sleep(_POLL_INTERVAL)
    slot = _Slot(semaphore)
    token = _held.set((*_held.get(), slot))
    try:
        yield
    finally:
        slot.leave()
        _held.reset(token)


def holds_a_slot_of(semaphore: threading.Semaphore) -> bool:
    return any(slot.semaphore is semaphore and slot.users for slot in _held.get())


def keep_slots_until(thread: Future[Any]) -> None:
    """Note that the current task has stopped waiting for a thread that is still at work."""
    for slot in _held.get():
        slot.keep_until(thread)


@asynccontextmanager
async def task_group() -> AsyncIterator[TaskGroup]:
    """Open an anyio task group whose failure is not wrapped in an `ExceptionGroup`.

    Yields:
        The task group. If its tasks or the `async with` block fail, the first exception is raised
        as it is, and any others are dropped.
    """
    try:
        async with anyio.create_task_group() as tasks:
            yield tasks
        return
    except BaseExceptionGroup as group:
        first = group.exceptions[0]
    raise first


def _submit(job: Callable[[], None]) -> None:
    threads.get().submit(job)


def fulfil(future: Future[T], function: Callable[[], T]) -> None:
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)


async def run_in_thread(
    function: Callable[[], T], submit: Callable[[Callable[[], None]], None] = _submit
) -> T:
    """Wait while another thread runs a function, and return its result.

    If the wait is cancelled, a function that has already started keeps running in its thread, and
    one that has not started is never run. An exception from the function is raised here.

    Args:
        function: What to run.
        submit: Hands a job to the thread that is to run it. The default is a daemon thread.
    """
    result: Future[T] = Future()

    def job() -> None:
        if result.set_running_or_notify_cancel():
            fulfil(result, function)

    await anyio.lowlevel.checkpoint_if_cancelled()
    try:
        submit(job)
        if not result.done():
            await _wait_for(result)
    except BaseException:
        if not (result.cancel() or result.done()):
            keep_slots_until(result)
        raise
    return result.result()


class ToolThreads(Executor):
    """An executor for a library that starts a sync tool's thread itself.

    As with `run_in_thread`, a thread that nobody waits for any longer keeps the lock of
    `one_at_a_time`, and does not keep the program from ending.
    """

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Start a function in another thread.

        Args:
            fn: What to run.
            *args: Its positional arguments.
            **kwargs: Its keyword arguments.

        Returns:
            Its future, which cannot be cancelled.
        """
        result: Future[T] = Future()
        result.set_running_or_notify_cancel()
        _submit(partial(fulfil, result, partial(fn, *args, **kwargs)))
        keep_slots_until(result)
        return result


async def _wait_for(result: Future[Any]) -> None:
    finished = anyio.Event()
    # anyio's own way to call a loop from a thread blocks the thread until the loop has answered.
    loop: Any = anyio.lowlevel.current_token().native_token
    is_asyncio = isinstance(loop, asyncio.AbstractEventLoop)
    call_soon = loop.call_soon_threadsafe if is_asyncio else loop.run_sync_soon

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # the loop has ended, so nobody is waiting
            call_soon(finished.set)

    result.add_done_callback(wake)
    await finished.wait()


def _is_async(function: Callable[..., Any]) -> bool:
    if type(function) is FunctionType:  # the usual case, for which `inspect` is slow
        return bool(function.__code__.co_flags & inspect.CO_COROUTINE)
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(function).__call__
    )


async def call_function(
    function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]
) -> Any:
    """Call a function without blocking the event loop: await it, or run it in another thread.

    Args:
        function: The function, sync or async. Any exception that it raises is raised here.
        args: Its positional arguments.
        kwargs: Its keyword arguments.

    Returns:
        The function's result. If a sync function returns an awaitable, that is awaited first.

    Raises:
        RuntimeError: The function raised `CancelledError`, though the caller was not cancelled.
    """
    try:
        if _is_async(function):
            return await function(*args, **kwargs)
        result = await run_in_thread(lambda: function(*args, **kwargs))
        return await result if inspect.isawaitable(result) else result
    except asyncio.CancelledError as error:
        # A function also gets this error by awaiting some other task that was cancelled. Passing it
        # on in that case would end the current task, which nobody cancelled.
        task = asyncio.current_task()
        if anyio.current_effective_deadline() == -math.inf or (task and task.cancelling()):
            raise
        raise RuntimeError("it awaited something that had been cancelled") from error
