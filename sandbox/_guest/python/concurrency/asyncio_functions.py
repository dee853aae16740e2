"""The functions of asyncio as snippets see them, and the choice of which calls to defer for them.

Each hands its work to the real function, after turning its arguments into tasks in the order in
which they were written. So each also takes a host's call or a plain value.
"""

import asyncio
import contextvars
import sys
from collections.abc import Callable, Iterable
from functools import partial, wraps
from typing import Any

from sandbox._guest.python.concurrency.awaitables import DeferredCall, as_coroutine
from sandbox._guest.python.concurrency.event_loop import (
    EventLoop,
    Future,
    Repeatable,
    Task,
    current_run,
    loop,
    warn,
)
from sandbox._guest.python.concurrency.scheduler import scheduler
from sandbox._guest.python.concurrency.stand_ins import is_working_for_snippet, stand_in
from sandbox._guest.python.host.functions import Function

_Function = Callable[..., Any]
_Takers = Callable[[], list[Any]] | None
_replacements: dict[str, _Function] = {}
_new_real_loop = asyncio.new_event_loop
_GatheringFuture: Any = type(
    "_GatheringFuture", (Repeatable, vars(asyncio.tasks)["_GatheringFuture"]), {}
)


def _is_on_our_loop() -> bool:
    return scheduler.is_on_its_thread() and asyncio._get_running_loop() in (None, loop)


def _replaces_the_real_one(ours: _Function) -> _Function:
    """The real function still serves a real thread, and a loop that a package runs."""
    real = getattr(asyncio, ours.__name__)

    @wraps(real, assigned=("__module__", "__name__", "__qualname__", "__doc__"), updated=())
    def function(*args: Any, **kwargs: Any) -> Any:
        return (ours if _is_on_our_loop() else real)(*args, **kwargs)

    _replacements[ours.__name__] = function
    return ours


@_replaces_the_real_one
def run(main: Any, *, debug: object = None, loop_factory: object = None) -> Any:
    context, this_run = contextvars.copy_context(), object()
    context.run(current_run.set, this_run)
    try:
        result = loop.run_until_complete(loop.create_task(main, context=context))
        warn_of_forgotten(each for each in loop.unfinished if each.run is this_run)
        return result
    finally:
        if not (scheduler.channel.halted or scheduler.is_stopping):
            left = [each for each in loop.unfinished if each.run is this_run]
            for future in left:
                if not future.is_cleaning_up:
                    future.cancel()
            for future in left:
                loop.wait_until_done(future)


def warn_of_forgotten(futures: Iterable[Any]) -> None:
    """Tell of the tasks that are about to be cancelled although nothing ever waited for them."""
    if count := sum(
        not (each.done() or each.is_watched or (isinstance(each, Task) and each.cancelling()))
        for each in futures
    ):
        warn(f"{count} task(s) had not finished, and were cancelled. Await each task.")


@_replaces_the_real_one
def gather(*awaitables: Any, return_exceptions: bool = False) -> Any:
    if not awaitables:
        (nothing := loop.create_future()).set_result([])
        return nothing
    result = asyncio.tasks.gather(*_as_futures(awaitables), return_exceptions=return_exceptions)
    result.__class__ = _GatheringFuture
    loop.track(result)
    return result


@_replaces_the_real_one
def wait(fs: Any, **options: Any) -> Any:
    async def waiting() -> Any:
        return await asyncio.tasks.wait(_as_futures(_several(fs, "wait")), **options)

    return waiting()


@_replaces_the_real_one
def as_completed(fs: Any, **options: Any) -> Any:
    return asyncio.tasks.as_completed(_as_futures(_several(fs, "as_completed")), **options)


@_replaces_the_real_one
def wait_for(fut: Any, timeout: float | None) -> Any:
    return asyncio.tasks.wait_for(fut if asyncio.isfuture(fut) else as_coroutine(fut), timeout)


@_replaces_the_real_one
def shield(arg: Any) -> Any:
    return asyncio.tasks.shield(loop.as_future(arg))


@_replaces_the_real_one
def ensure_future(coro_or_future: Any, **_: object) -> Any:
    return loop.as_future(coro_or_future)


@_replaces_the_real_one
def create_task(coro: Any, **options: Any) -> Any:
    return loop.create_task(coro, **options)


@_replaces_the_real_one
def all_tasks(*_: object, **__: object) -> set[Any]:
    return {each for each in loop.unfinished if isinstance(each, Task) and not each.done()}


@_replaces_the_real_one
def get_event_loop() -> EventLoop:
    return loop


def _new_event_loop() -> asyncio.AbstractEventLoop:
    return loop if scheduler.is_on_its_thread() and is_working_for_snippet() else _new_real_loop()


def _as_futures(values: Iterable[Any]) -> list[Any]:
    """Start a task for each value. A coroutine that is given twice runs once."""
    # All are checked before any is started, so that an error leaves nothing running.
    checked = [each if asyncio.isfuture(each) else as_coroutine(each) for each in values]
    futures = {each: loop.as_future(each) for each in dict.fromkeys(checked)}
    return [futures[each] for each in checked]


def _several(values: Any, name: str) -> Any:
    if hasattr(type(values), "__await__"):
        raise TypeError(f"asyncio.{name} takes a list: write asyncio.{name}([first, second])")
    if isinstance(values, set | frozenset):
        # A coroutine is hashed by its address, so a set of them has no order that can be repeated.
        return sorted(values, key=_description)
    return values


def _description(value: Any) -> tuple[int, str]:
    if isinstance(value, Repeatable | DeferredCall):
        return hash(value), ""
    if frame := getattr(value, "cr_frame", None):
        arguments = [each for each in frame.f_locals.values() if type(each) in (int, float, str)]
        return 0, f"{value.__qualname__} {arguments}"
    return 0, ""


def defer(function: Any, takers: _Takers = None) -> Any:
    """Return what to call in place of `function`, where the result is only going to be awaited."""
    inner = function.func if type(function) is partial else function
    if not (isinstance(inner, Function) and _is_on_our_loop() and _all_await(takers)):
        return function
    line = sys._getframe(1).f_lineno

    def deferred(*args: Any, **kwargs: Any) -> DeferredCall:
        return DeferredCall(inner, args, kwargs, line)

    if inner is function:
        return deferred
    return partial(deferred, *function.args, **function.keywords)


def defer_in_map(function: Any, takers: _Takers = None) -> Any:
    if function is not map:
        return function
    return lambda first, *iterables, **options: map(defer(first, takers), *iterables, **options)


def _all_await(takers: _Takers) -> bool:
    try:
        functions = takers() if takers else []
    except (NameError, AttributeError):
        return False
    return all(
        any(function is ours for ours in _replacements.values())
        or isinstance(getattr(function, "__self__", None), EventLoop | asyncio.TaskGroup)
        for function in functions
    )


def install() -> None:
    # `asyncio.Runner` makes its loop with this, and `unittest` uses a runner for async tests.
    vars(asyncio.events)["new_event_loop"] = _new_event_loop
    stand_in(asyncio, Future=Future, Task=Task, new_event_loop=_new_event_loop, **_replacements)
