"""Runs long synchronous work on the event loop in short slices, between which other tasks run.

A thread would not do, because pydantic and msgspec hold the GIL and a thread cannot be stopped. The
work runs in a greenlet instead, so `pause` can suspend it from any depth, even from a function that
pydantic or jsonschema has called.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any, TypeVar, TypeVarTuple

import anyio
import anyio.lowlevel
from greenlet import getcurrent, greenlet

from sandbox._host.base.concurrency import fulfil, run_in_thread
from sandbox._wire.pacing import sliced_work

T = TypeVar("T")
Args = TypeVarTuple("Args")

_SECONDS_PER_SLICE = 0.001
_idle = threading.local()
"""Keeps one greenlet for each thread, because starting one takes longer than most work does."""
_lock: anyio.lowlevel.RunVar[anyio.Lock] = anyio.lowlevel.RunVar("slices")


class _Slicer(greenlet):
    work: tuple[Callable[..., Any], tuple[Any, ...]] | None = None
    result: Any = None
    slice_ends = 0.0
    waits_for: Callable[[], None] | None = None
    """What has to be run in a thread before the next slice."""

    def run(self) -> None:
        while self.work and self.parent is not None:
            sliced_work.set(self)
            try:
                self.result = self.work[0](*self.work[1])
            finally:
                sliced_work.set(None)
            self.work = None
            self.parent.switch()

    def run_slice(self) -> bool:
        """Resume the work, and say whether it is done. Its exception is raised here."""
        self.slice_ends = perf_counter() + _SECONDS_PER_SLICE
        self.switch()
        return self.work is None

    def end_slice(self) -> None:
        # A thread or a task that the work has started inherits `sliced_work`, and is not sliced.
        if getcurrent() is self and self.parent is not None:
            self.parent.switch()

    def wait_for_thread(self, function: Callable[[], T]) -> T:
        if getcurrent() is not self:
            return function()
        outcome: Future[T] = Future()
        self.waits_for = partial(fulfil, outcome, function)
        self.end_slice()
        self.waits_for = None
        return outcome.result()


async def in_slices(function: Callable[[*Args], T], *args: *Args) -> T:
    """Call a function that calls `pause` often, and let other tasks run at those points.

    Work that fits in one slice never waits. If the task is cancelled at such a point, the
    function is stopped there by an exception that derives from `BaseException`.

    Args:
        function: A synchronous function. Any exception that it raises is raised here.
        *args: Its arguments.

    Returns:
        The function's result.
    """
    slicer: _Slicer = vars(_idle).pop("slicer", None) or _Slicer()
    slicer.parent = caller = getcurrent()
    slicer.work, slicer.gr_context = (function, args), caller.gr_context
    while not slicer.run_slice():
        try:
            if slicer.waits_for:
                await run_in_thread(slicer.waits_for)
            await _wait_for_next_slice()
        except BaseException:
            with suppress(Exception):  # pydantic may report being stopped as an error of its own
                slicer.throw()
            raise
    result: T = slicer.result
    slicer.result = slicer.gr_context = None
    _idle.slicer = slicer
    return result


async def _wait_for_next_slice() -> None:
    # With this lock, each round of the event loop has one slice, however many tasks have work.
    if _lock.get(None) is None:
        _lock.set(anyio.Lock())
    async with _lock.get():
        await anyio.lowlevel.checkpoint()
