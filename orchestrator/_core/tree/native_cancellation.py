"""Turns asyncio's own cancellation of the user's task into anyio's.

`Task.cancel`, and so `asyncio.wait_for`, interrupts whatever its task is awaiting, even inside an
anyio shield. Our code relies on shields to give back what it holds, so it never runs in a task that
the user can cancel in that way.
"""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio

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
