"""Two things that anyio does almost, but not quite, as we need."""

import asyncio
import contextvars
import inspect
import math
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

import anyio
import anyio.from_thread
import anyio.lowlevel
from anyio.abc import TaskGroup

T = TypeVar("T")


@asynccontextmanager
async def task_group() -> AsyncIterator[TaskGroup]:
    """A task group that raises its first exception as itself, not inside a group."""
    try:
        async with anyio.create_task_group() as tasks:
            yield tasks
        return
    except BaseExceptionGroup as group:
        first = group.exceptions[0]
    raise first


async def in_thread(function: Callable[[], T]) -> T:
    """Run a function in a thread of its own, which is abandoned on cancellation.

    anyio's threads come from a limited pool, in which waiting parents could starve their children,
    and an abandoned one delays the interpreter's exit.
    """

    def start(job: Callable[[], None]) -> None:
        threading.Thread(target=contextvars.copy_context().run, args=[job], daemon=True).start()

    return await handed_over(function, start)


async def handed_over(
    function: Callable[[], T], to_thread: Callable[[Callable[[], None]], None]
) -> T:
    """Wait while a thread runs a function. On cancellation, it is run only if it has begun."""
    result: Future[T] = Future()
    finished = anyio.Event()
    token = anyio.lowlevel.current_token()

    def job() -> None:
        if not result.set_running_or_notify_cancel():
            return
        try:
            result.set_result(function())
        except BaseException as error:
            result.set_exception(error)
        with suppress(RuntimeError):  # the loop has ended, so nobody is waiting
            anyio.from_thread.run_sync(finished.set, token=token)

    await anyio.lowlevel.checkpoint_if_cancelled()
    to_thread(job)
    try:
        await finished.wait()
    finally:
        result.cancel()
    return result.result()


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(function).__call__
    )


async def invoke(function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Call the host's code, sync or async, without blocking the event loop."""
    try:
        if is_async(function):
            return await function(*args, **kwargs)
        result = await in_thread(lambda: function(*args, **kwargs))
        return await result if inspect.isawaitable(result) else result
    except asyncio.CancelledError as error:
        # Awaiting a cancelled task raises this too, and would end a task that nobody cancelled.
        task = asyncio.current_task()
        if anyio.current_effective_deadline() == -math.inf or (task and task.cancelling()):
            raise
        raise RuntimeError("it awaited something that had been cancelled") from error
