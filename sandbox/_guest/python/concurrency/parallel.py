"""`parallel_map` and `parallel_find`, which run a function on each item in a task of its own."""

import operator
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import CoroutineType
from typing import Any

from sandbox._guest.python.concurrency.event_loop import run_in_idle_loop
from sandbox._guest.python.concurrency.scheduler import (
    Deadlock,
    GreenletTask,
    Waiter,
    own_context,
    scheduler,
)
from sandbox._guest.python.concurrency.threads import TaskThread


def parallel_map(
    fn: Callable[[Any], Any], items: Iterable[Any], limit: int | None = None
) -> list[Any]:
    """Call `fn` on each item, `limit` at a time, and return the results in the items' order.

    The first error cancels the other calls and is raised.
    """
    results: dict[int, Any] = {}
    _Group("parallel_map", fn, results.__setitem__).run(items, limit)
    return [results[index] for index in range(len(results))]


def parallel_find(fn: Callable[[Any], Any], items: Iterable[Any], limit: int | None = None) -> Any:
    """Call `fn` on each item, `limit` at a time, and return the first truthy result, or `None`.

    That result, or the first error, cancels the other calls.
    """
    found: list[Any] = []

    def take(_: int, result: Any) -> bool:
        if result:
            found.append(result)
        return bool(found)

    _Group("parallel_find", fn, take).run(items, limit)
    return found[0] if found else None


class _Group:
    def __init__(
        self, name: str, function: Callable[[Any], Any], take: Callable[[int, Any], bool | None]
    ) -> None:
        """`take` gets each index and result, and returns true to cancel the rest."""
        self._name = name
        self._function = function
        self._take = take
        self._tasks: dict[GreenletTask, None] = {}
        self._waiter: Waiter | None = None
        self._is_decided = False
        self._error: BaseException | None = None

    def run(self, items: Iterable[Any], limit: int | None) -> None:
        iterator, limit = self._checked(items, limit)
        if not scheduler.is_on_its_thread():
            any(self._take(index, self._function(item)) for index, item in enumerate(iterator))
            return
        try:
            for index, item in enumerate(iterator):
                if not self._is_decided:
                    self._start(index, item)
                    self._wait_for_fewer_than(limit)
                if self._is_decided:
                    break
            self._wait_for_fewer_than(1)
        except BaseException:
            self._cancel_the_rest()
            self._wait_for_fewer_than(1)
            raise
        if self._error is not None:
            raise self._error

    def _checked(self, items: Iterable[Any], limit: Any) -> tuple[Iterator[Any], int]:
        name = self._name
        usage = f"call it as {name}(fn, items, limit), where the limit is optional"
        if not callable(self._function):
            kind = type(self._function).__name__
            raise TypeError(f"{name} needs a function first, not {kind}: {usage}")
        if not (isinstance(items, Iterable) or hasattr(items, "__getitem__")):
            raise TypeError(f"{name} needs a list, not {type(items).__name__}: {usage}")
        if limit is None:
            limit = scheduler.channel.calls.at_once
        elif isinstance(limit, float) and limit.is_integer():
            limit = int(limit)
        if not hasattr(limit, "__index__") or operator.index(limit) < 1:
            raise ValueError(f"the limit of {name} must be 1 or more, not {limit!r}")
        return iter(items), operator.index(limit)

    def _start(self, index: int, item: Any) -> None:
        scheduler.raise_if_stopped()
        task = GreenletTask(partial(self._run_item, index, item), own_context())
        task.thread = TaskThread(f"{self._name}_{index}")
        task.on_done = partial(self._remove, task)
        self._tasks[task] = None
        scheduler.resume(task)

    def _run_item(self, index: int, item: Any) -> None:
        try:
            result = self._function(item)
            if isinstance(result, CoroutineType):
                result = run_in_idle_loop(result)
            if not self._is_decided and self._take(index, result):
                self._cancel_the_rest()
        except BaseException as error:
            if not self._is_decided:
                self._error = error
                self._cancel_the_rest()

    def _remove(self, task: GreenletTask) -> None:
        del self._tasks[task]
        task.on_done = None
        if self._waiter:
            self._waiter.wake()

    def _cancel_the_rest(self) -> None:
        self._is_decided = True
        for task in list(self._tasks):
            scheduler.cancel(task)

    def _wait_for_fewer_than(self, count: int) -> None:
        while len(self._tasks) >= count:
            self._waiter = Waiter()
            try:
                scheduler.wait(self._waiter)
            except Deadlock as deadlock:
                # The error goes to a task that is stuck, so that it names a line of the function.
                stuck = next(iter(self._tasks))
                if self._is_decided or not stuck.waiter:
                    raise
                stuck.interruption = deadlock.with_traceback(None)
                stuck.waiter.wake()
