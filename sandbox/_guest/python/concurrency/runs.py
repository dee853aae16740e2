"""Runs a snippet's code with its tasks, and sees to it that none of them outlives the run."""

import asyncio
import contextvars
import time
from collections.abc import Callable
from contextlib import suppress
from inspect import CO_COROUTINE
from types import CodeType, CoroutineType, TracebackType
from typing import Any

from greenlet import getcurrent

from sandbox._guest.channel import Channel
from sandbox._guest.python.concurrency import asyncio_functions, executors, threads
from sandbox._guest.python.concurrency.awaitables import awaitable, never_awaited
from sandbox._guest.python.concurrency.event_loop import (
    EventLoop,
    idle_loop,
    report_unseen_errors,
    reset_loops,
    used_loops,
)
from sandbox._guest.python.concurrency.executors import busy_executors
from sandbox._guest.python.concurrency.parallel import parallel_find, parallel_map
from sandbox._guest.python.concurrency.scheduler import Deadlock, GreenletTask, scheduler, warn
from sandbox._guest.python.language import awaited_calls
from sandbox._guest.python.language.policy import VALUE

_SECONDS_TO_CLEAN_UP = 1
_CALLS_NAMED = 5
BUILTINS: dict[str, Any] = {
    "parallel_map": parallel_map,
    "parallel_find": parallel_find,
    awaited_calls.AWAITABLE: awaitable,
    awaited_calls.DEFER: asyncio_functions.defer,
    awaited_calls.DEFER_IN_MAP: asyncio_functions.defer_in_map,
    awaited_calls.DEFER_IF_AWAITED: asyncio_functions.defer_if_awaited,
    awaited_calls.CHECK_GATHERED: asyncio_functions.check_gathered,
}


def install(channel: Channel) -> None:
    scheduler.channel = channel
    for module in (threads, executors, asyncio_functions):
        module.install()


def evaluate(snippet: CodeType, globals: dict[str, Any]) -> Any:
    """Run a snippet, which may await at its top level, and return its value."""
    return call(_in_one_task if snippet.co_flags & CO_COROUTINE else _at_once, snippet, globals)


def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Begin a run by calling a function. If it gives a coroutine, run that and give its result."""
    if scheduler.is_in_use:  # an `atexit` function or a thread has left something
        _stop_everything()
    try:
        result = function(*args, **kwargs)
        return _run_at_top_level(result) if _is_unstarted(result) else result
    except BaseExceptionGroup as error:
        if _is_from_task_group(error):
            raise _first_cause(error) from None
        raise


def end_run(has_failed: bool) -> None:
    if not scheduler.is_in_use:
        return
    try:
        if not scheduler.channel.halted:
            _wind_down(has_failed)
            if scheduler.channel.tape.is_playing:
                time.monotonic()  # a log in format 2 may have a reading for a brief cleanup
    finally:
        _stop_everything()


def _is_unstarted(value: Any) -> bool:
    return type(value) is CoroutineType and not value.cr_suspended and bool(value.cr_frame)


def _at_once(snippet: CodeType, globals: dict[str, Any]) -> Any:
    exec(snippet, globals)
    return globals.pop(VALUE, None)


async def _in_one_task(snippet: CodeType, globals: dict[str, Any]) -> Any:
    await eval(snippet, globals)
    value = globals.pop(VALUE, None)
    return await value if _is_unstarted(value) else value


def _run_at_top_level(coroutine: Any) -> Any:
    # The snippet's own context is used, not a copy, so that what it sets there lasts.
    if getcurrent().gr_context is None:
        getcurrent().gr_context = contextvars.Context()
    loop = idle_loop()
    return loop.run_until_complete(loop.create_task(coroutine, context=getcurrent().gr_context))


def _wind_down(has_failed: bool) -> None:
    """End the tasks and then the jobs, in the order of `asyncio.run` and of a script's exit."""
    loops = _cancel_tasks(has_failed)
    if busy_executors:
        with suppress(Deadlock):
            for loop in loops:
                loop.finish_jobs()
            if not has_failed:
                scheduler.run_until(lambda: not any(e.is_awaited_at_end for e in busy_executors))
        _cancel_jobs()
        _cancel_tasks(has_failed)
    if not has_failed:
        if never_awaited:
            names = ", ".join(list(dict.fromkeys(never_awaited.values()))[:_CALLS_NAMED])
            warn(f"{len(never_awaited)} call(s) were never awaited, and so were not made: {names}.")
        report_unseen_errors()


def _cancel_tasks(has_failed: bool) -> list[EventLoop]:
    """Do so in the loops that no job is running, and return those."""
    loops = [loop for loop in used_loops if not loop.is_running()]
    if not has_failed:
        for loop in loops:
            loop.warn_of_forgotten_tasks()
    # Each gets a task of the scheduler, because a `finally` block may wait for too long.
    tasks = [GreenletTask(loop.cancel_tasks, None) for loop in loops]
    for task in tasks:
        scheduler.resume(task)
    _let_clean_up(lambda: all(task.is_done for task in tasks))
    return loops


def _cancel_jobs() -> None:
    if jobs := sum(executor.count_running_jobs() for executor in busy_executors):
        warn(f"{jobs} job(s) of an executor were stopped before they had finished.")
    if jobs := sum(executor.count_waiting_jobs() for executor in busy_executors):
        warn(f"{jobs} job(s) of an executor had not started, and were cancelled.")
    for executor in list(busy_executors):
        executor.cancel_jobs()
    _let_clean_up(lambda: not busy_executors)


def _let_clean_up(is_over: Callable[[], bool]) -> None:
    scheduler.run_briefly()
    if is_over():
        return
    late: list[bool] = []
    timer = scheduler.timers.add(time.monotonic() + _SECONDS_TO_CLEAN_UP, lambda: late.append(True))
    scheduler.run_until(lambda: bool(late) or is_over())
    scheduler.timers.cancel(timer)


def _stop_everything() -> None:
    scheduler.is_stopping = True
    try:
        while True:
            scheduler.stop_all()
            for loop in list(used_loops):
                loop.stop_tasks()
            if not (scheduler.has_tasks or any(loop.unfinished for loop in used_loops)):
                break
    finally:
        never_awaited.clear()
        reset_loops()
        scheduler.reset()


def _is_from_task_group(error: BaseException) -> bool:
    return isinstance(error, BaseExceptionGroup) and error.message.endswith(
        f"in a {asyncio.TaskGroup.__name__}"
    )


def _first_cause(error: Any) -> Any:
    """Return the first error in a group, whose own message says neither what nor where."""
    outer: list[TracebackType] = []
    while _is_from_task_group(error):
        entry = error.__traceback__
        while entry:
            outer.append(entry)
            entry = entry.tb_next
        error = error.exceptions[0]
    stack = error.__traceback__
    for entry in reversed(outer):
        stack = TracebackType(stack, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return error.with_traceback(stack)
