"""Runs a snippet's code with its tasks, and sees to it that none of them outlives the run."""

import asyncio
import contextvars
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from inspect import CO_COROUTINE
from types import CodeType, CoroutineType, TracebackType
from typing import Any

from greenlet import getcurrent

from sandbox._guest.channel import Channel
from sandbox._guest.python.concurrency import asyncio_functions, executors, threads
from sandbox._guest.python.concurrency.awaitables import awaitable, never_awaited
from sandbox._guest.python.concurrency.event_loop import loop, warn
from sandbox._guest.python.concurrency.executors import busy_executors
from sandbox._guest.python.concurrency.parallel import parallel_find, parallel_map
from sandbox._guest.python.concurrency.scheduler import Deadlock, scheduler
from sandbox._guest.python.language.awaited_calls import AWAITABLE, DEFER, DEFER_IN_MAP

_SECONDS_TO_CLEAN_UP = 1
_CALLS_NAMED = 5


class Concurrency:
    def __init__(self, channel: Channel) -> None:
        self._channel = scheduler.channel = channel
        self._has_failed = False
        self._has_ended = True
        self.builtins: dict[str, Any] = {
            "parallel_map": parallel_map,
            "parallel_find": parallel_find,
            AWAITABLE: awaitable,
            DEFER: asyncio_functions.defer,
            DEFER_IN_MAP: asyncio_functions.defer_in_map,
        }
        for module in (threads, executors, asyncio_functions):
            module.install()

    def after_import(self) -> None:
        """Do nothing, because the fork server has loaded every module that is adapted here."""

    def evaluate(self, code: CodeType, globals: dict[str, Any]) -> Any:
        """Run compiled code, which may await at its top level."""
        if code.co_flags & CO_COROUTINE:
            return self.call(lambda: _run_at_top_level(eval(code, globals)))
        return self.call(partial(eval, code, globals))

    def call(self, function: Callable[[], Any]) -> Any:
        """Call a snippet's function. If it gives a coroutine, run that and give its result."""
        if self._has_ended:
            self._has_ended = self._has_failed = False
            if scheduler.is_in_use:  # an `atexit` function or a thread has left something
                _stop_everything()
        try:
            result = function()
            if type(result) is CoroutineType and not result.cr_suspended and result.cr_frame:
                result = _run_at_top_level(result)
            self._has_failed = False
            return result
        except BaseException as error:
            self._has_failed = not (isinstance(error, SystemExit) and error.code in (None, 0))
            if _is_from_task_group(error):
                raise _first_cause(error) from None
            raise

    def end_run(self) -> None:
        self._has_ended = True
        if not scheduler.is_in_use:
            return
        try:
            if not self._channel.halted:
                if not self._has_failed:
                    _finish_jobs()
                    _warn_of_skipped_work()
                _cancel_and_let_clean_up()
                if not self._has_failed:
                    loop.report_unseen_errors()
        finally:
            _stop_everything()


def _run_at_top_level(coroutine: Any) -> Any:
    # The snippet's own context is used, not a copy, so that what it sets there lasts.
    if getcurrent().gr_context is None:
        getcurrent().gr_context = contextvars.Context()
    if scheduler.current is not scheduler.main:
        return loop.run_until_complete(coroutine)
    return loop.run_until_complete(loop.create_task(coroutine, context=getcurrent().gr_context))


def _finish_jobs() -> None:
    with suppress(Deadlock):
        scheduler.run_until(lambda: not any(each.is_awaited_at_end for each in busy_executors))


def _warn_of_skipped_work() -> None:
    asyncio_functions.warn_of_forgotten(loop.unfinished)
    if jobs := sum(executor.count_waiting_jobs() for executor in busy_executors):
        warn(f"{jobs} job(s) of an executor had not started, and were cancelled.")
    if never_awaited:
        names = ", ".join(list(dict.fromkeys(never_awaited.values()))[:_CALLS_NAMED])
        warn(f"{len(never_awaited)} call(s) were never awaited, and so were not made: {names}.")


def _cancel_and_let_clean_up() -> None:
    for future in list(loop.unfinished):
        if not future.is_cleaning_up:
            future.cancel("a task does not outlive the snippet that created it")
    for executor in list(busy_executors):
        executor.cancel_jobs()
    _run_what_is_left()
    if generators := loop.generators.take_unfinished():
        for generator in generators:
            loop.close_generator(generator)
        _run_what_is_left()


def _run_what_is_left() -> None:
    if not (loop.unfinished or scheduler.has_tasks):
        return
    late: list[bool] = []
    timer = scheduler.timers.add(time.monotonic() + _SECONDS_TO_CLEAN_UP, lambda: late.append(True))
    scheduler.run_until(lambda: bool(late) or not (loop.unfinished or scheduler.has_tasks))
    scheduler.timers.cancel(timer)


def _stop_everything() -> None:
    scheduler.is_stopping = True
    try:
        loop.stop_tasks()
        while scheduler.has_tasks or loop.unfinished:
            scheduler.stop_all()
            loop.stop_tasks()
    finally:
        never_awaited.clear()
        loop.reset()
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
