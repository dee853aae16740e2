"""The functions of asyncio as snippets see them, and the choice of which calls to defer for them.

Each hands its work to the real function, after turning its arguments into tasks in the order in
which they were written. So each also takes a deferred call, and works outside a coroutine.
"""

import asyncio
import inspect
import sys
from collections.abc import Callable, ItemsView, Iterable, KeysView, Mapping
from functools import partial, wraps
from typing import Any, cast

from sandbox._guest.python.concurrency.awaitables import DeferredCall, as_coroutine
from sandbox._guest.python.concurrency.event_loop import (
    EventLoop,
    Future,
    Repeatable,
    Task,
    current_loop,
    idle_loop,
    run_in_idle_loop,
)
from sandbox._guest.python.concurrency.scheduler import scheduler
from sandbox._guest.python.concurrency.stand_ins import is_working_for_snippet, stand_in
from sandbox._guest.python.host.functions import Function
from sandbox._guest.python.language.policy import STOP_IF_HALTED

_Function = Callable[..., Any]
_Takers = Callable[[], list[Any]] | None
_replacements: dict[str, _Function] = {}
_new_real_loop = asyncio.new_event_loop
_LoopBound = vars(asyncio.mixins)["_LoopBoundMixin"]
_bind_to_real_loop = _LoopBound._get_loop
_GatheringFuture: Any = type(
    "_GatheringFuture", (Repeatable, vars(asyncio.tasks)["_GatheringFuture"]), {}
)


def _is_on_our_loop() -> bool:
    loop = asyncio._get_running_loop()
    return scheduler.is_on_its_thread() and (loop is None or type(loop) is EventLoop)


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
    return run_in_idle_loop(main)


@_replaces_the_real_one
def gather(*awaitables: Any, return_exceptions: bool = False) -> Any:
    if not awaitables:
        (nothing := current_loop().create_future()).set_result([])
        return nothing
    futures = _as_futures(awaitables, may_be_plain=True)
    result: Any = asyncio.tasks.gather(*futures, return_exceptions=return_exceptions)
    result.__class__ = _GatheringFuture
    result.get_loop().track(result)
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
    return asyncio.tasks.shield(current_loop().as_future(arg))


@_replaces_the_real_one
def ensure_future(coro_or_future: Any, *, loop: Any = None) -> Any:
    return (loop or current_loop()).as_future(coro_or_future)


@_replaces_the_real_one
def create_task(coro: Any, **options: Any) -> Any:
    return current_loop().create_task(coro, **options)


@_replaces_the_real_one
def all_tasks(loop: Any = None) -> set[Any]:
    unfinished = (loop or current_loop()).unfinished
    return {each for each in unfinished if isinstance(each, Task) and not each.done()}


@_replaces_the_real_one
def get_event_loop() -> EventLoop:
    return current_loop()


def _new_event_loop() -> asyncio.AbstractEventLoop:
    is_ours = scheduler.is_on_its_thread() and is_working_for_snippet()
    return idle_loop() if is_ours else _new_real_loop()


def _loop_to_wait_in(lock: object) -> Any:
    """Bind no lock or queue to one of our loops, which share a thread and can wake each other."""
    loop = asyncio._get_running_loop()
    return loop if type(loop) is EventLoop else _bind_to_real_loop(lock)


def _as_futures(values: Iterable[Any], may_be_plain: bool = False) -> list[Any]:
    """Start a task for each value. A coroutine that is given twice runs once."""
    # All are checked before any is started, so that an error leaves nothing running.
    checked = [
        each if asyncio.isfuture(each) else as_coroutine(each, may_be_plain=may_be_plain)
        for each in values
    ]
    loop = current_loop()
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
    inner: Any = function.func if type(function) is partial else function
    is_the_hosts = isinstance(inner, Function)
    if not ((is_the_hosts or _is_plain_def(inner)) and _is_on_our_loop() and _all_await(takers)):
        return function
    if not is_the_hosts:
        return partial(_call_to_await, function)

    def deferred(*args: Any, **kwargs: Any) -> DeferredCall:
        return DeferredCall(inner, args, kwargs, sys._getframe(1).f_lineno)

    if inner is function:
        return deferred
    return partial(deferred, *function.args, **function.keywords)


def defer_if_awaited(function: Any) -> Any:
    """The same for a call whose result is returned, so that it depends on who gets that."""
    caller = sys._getframe(1).f_back
    return defer(function) if caller and caller.f_code is _call_to_await.__code__ else function


def _call_to_await(function: _Function, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _is_plain_def(function: Any) -> bool:
    """Say whether this is a snippet's lambda, function or method, and is not async."""
    inner: Any = function.__func__ if inspect.ismethod(function) else function
    is_the_snippets = inspect.isfunction(inner) and STOP_IF_HALTED in cast(Any, inner).__builtins__
    return is_the_snippets and not inner.__code__.co_flags & inspect.CO_COROUTINE


def check_gathered(items: Any, takers: _Takers) -> Any:
    """Refuse `gather(*a_dict)`, which would give the keys back as if they were results."""
    is_keys = isinstance(items, Mapping | KeysView | ItemsView)
    if is_keys and _all_await(takers) and not all(map(inspect.isawaitable, items)):
        raise TypeError(
            "asyncio.gather got a dict's keys, which cannot be awaited. "
            "Write `asyncio.gather(*calls.values())`"
        )
    return items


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
    _LoopBound._get_loop = _loop_to_wait_in
    stand_in(asyncio, Future=Future, Task=Task, new_event_loop=_new_event_loop, **_replacements)
