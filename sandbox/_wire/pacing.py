"""Lets long work make way for the host's other tasks, also in code that guests share.

These functions act only inside the host's `in_slices`. A guest has its process to itself.
"""

from collections.abc import Callable
from contextvars import ContextVar
from time import perf_counter
from typing import Protocol, TypeVar

T = TypeVar("T")


class SlicedWork(Protocol):
    slice_ends: float

    def end_slice(self) -> None: ...

    def wait_for_thread(self, function: Callable[[], T]) -> T: ...


sliced_work: ContextVar[SlicedWork | None] = ContextVar("sliced_work", default=None)


def pause() -> None:
    """Let other tasks run if the current slice is over. Outside `in_slices`, it does nothing."""
    if (work := sliced_work.get()) is not None and perf_counter() > work.slice_ends:
        work.end_slice()


def wait_for_thread(function: Callable[[], T]) -> T:
    """Wait while a thread runs a function that cannot yield, but that mostly frees the GIL.

    Outside `in_slices`, the function is simply called.
    """
    work = sliced_work.get()
    return function() if work is None else work.wait_for_thread(function)
