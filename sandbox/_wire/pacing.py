"""Lets long work make way for the host's other tasks, also in code that guests share.

These functions act only inside the host's `in_slices`. A guest has its process to itself.
"""

import importlib
import sys
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from itertools import chain, islice
from time import perf_counter
from typing import Any, Protocol, TypeVar

T = TypeVar("T")

ITEMS_PER_STEP = 256


class SlicedWork(Protocol):
    slice_ends: float

    def end_slice(self) -> None: ...

    def wait_for_thread(self, function: Callable[[], T]) -> T: ...


sliced_work: ContextVar[SlicedWork | None] = ContextVar("sliced_work", default=None)


def pause() -> None:
    """Let other tasks run if the current slice is over. Outside `in_slices`, it does nothing."""
    if (work := sliced_work.get()) is not None and perf_counter() > work.slice_ends:
        work.end_slice()


def batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch
        pause()


def paced(items: Iterable[T]) -> Iterator[T]:
    """Go through many items that each take little work, and pause after every few."""
    return chain.from_iterable(batches(items, ITEMS_PER_STEP))


def wait_for_thread(function: Callable[[], T]) -> T:
    """Wait while a thread runs a function that cannot yield, but that mostly frees the GIL.

    Outside `in_slices`, the function is simply called.
    """
    work = sliced_work.get()
    return function() if work is None else work.wait_for_thread(function)


def imported(name: str) -> Any:
    """Return a module. If it has yet to load, which takes pandas a second, a thread loads it."""
    module = sys.modules.get(name)
    if module and not getattr(module.__spec__, "_initializing", False):
        return module
    return wait_for_thread(lambda: importlib.import_module(name))
