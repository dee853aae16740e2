"""`PerProcess`: keeps a forked copy of the host away from its parent's processes and connections.

A child inherits its parent's objects and descriptors, but not the threads that serve them. So it
must not use those objects, nor close them in the usual way, nor even let them be collected.
"""

import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class PerProcess(Generic[T]):
    """Holds a value of which each process has its own. After `os.fork()`, the child makes another.

    The child never frees the value that it inherited, because a finalizer could end one of the
    parent's connections.

    Args:
        make: Makes the value, at the first `get` in each process.
        around_fork: Gives a context manager that is entered before each fork and exited after it,
            such as a lock that keeps the value from being copied half-way through a change.
        disown: Is called in the child with the inherited value, to close the child's copies of its
            descriptors. It must do nothing that the parent could notice.
    """

    def __init__(
        self,
        make: Callable[[], T],
        *,
        around_fork: Callable[[T], AbstractContextManager[object]] | None = None,
        disown: Callable[[T], object] | None = None,
    ) -> None:
        self._make = make
        self._around_fork = around_fork
        self._disown = disown
        self._made: list[T] = []
        self._making = threading.Lock()
        _instances[id(self)] = self

    def get(self) -> T:
        """Return this process's value. An exception from `make` is raised here."""
        if not self._made:
            with self._making:
                if not self._made:
                    self._made.append(self._make())
        return self._made[0]


_instances: weakref.WeakValueDictionary[int, PerProcess[Any]] = weakref.WeakValueDictionary()
_one_fork_at_a_time = threading.RLock()
_until_forked = ExitStack()


def _all() -> list[PerProcess[Any]]:
    # `valuerefs` copies in one step. Iteration would fail if another thread added an instance.
    return [each for reference in _instances.valuerefs() if (each := reference())]


def _before_fork() -> None:
    _one_fork_at_a_time.acquire()
    _until_forked.callback(_one_fork_at_a_time.release)
    for each in _all():
        if each._made and each._around_fork:
            _until_forked.enter_context(each._around_fork(each._made[0]))


def _in_parent() -> None:
    _until_forked.pop_all().close()


def _in_child() -> None:
    # The stack makes every call to `disown`, even if one of them fails.
    with _until_forked:
        for each in _all():
            inherited, each._made, each._making = each._made, [], threading.Lock()
            # A list in this module would not be enough, because Python frees those as it exits.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))
            if inherited and each._disown:
                _until_forked.callback(each._disown, inherited[0])


if sys.platform != "win32":
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
