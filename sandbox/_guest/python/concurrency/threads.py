"""Makes `time.sleep`, `threading` and `queue` let other tasks run where they would block."""

import _thread
import _threading_local
import operator
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from sandbox._guest.python.concurrency.scheduler import Waiter, other_threads_exist, scheduler
from sandbox._guest.python.concurrency.stand_ins import AlsoReal, is_working_for_snippet, stand_in
from sandbox._guest.python.native_functions import replace_functions

_LONGEST_SLEEP = 2**63 // 10**9
_real_current_thread = threading.current_thread


class TaskThread:
    """What a task sees as its thread. It also keeps the values of a `threading.local` apart."""

    daemon = False

    def __init__(self, name: str) -> None:
        self.name = name
        self.ident = self.native_id = scheduler.next_serial()

    def is_alive(self) -> bool:
        return True

    def __hash__(self) -> int:
        return self.ident

    def __repr__(self) -> str:
        return f"<Thread({self.name}, started {self.ident})>"


class Lock(metaclass=AlsoReal):
    """A lock that tasks and real threads can share."""

    _real = _thread.LockType

    def __init__(self) -> None:
        self._lock = _thread.allocate_lock()
        self._waiters: deque[Waiter] = deque()

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        if not blocking or not scheduler.is_on_its_thread() or (timeout <= 0 and timeout != -1):
            return self._lock.acquire(blocking, timeout)
        if self._lock.acquire(False):
            return True
        if scheduler.is_idle and (timeout > 0 or other_threads_exist()):
            return self._lock.acquire(True, timeout)
        deadline = time.monotonic() + timeout if timeout > 0 else None
        while True:
            self._waiters.append(waiter := Waiter())
            try:
                if self._lock.acquire(False):
                    waiter.wake()
                    return True
                if not scheduler.wait(waiter, deadline):
                    return self._lock.acquire(False)
            except BaseException:
                self._wake_next()  # this task may have been the one that was woken
                raise
            if self._lock.acquire(False):
                return True

    def release(self) -> None:
        self._lock.release()
        self._wake_next()

    def locked(self) -> bool:
        return self._lock.locked()

    def __enter__(self) -> bool:
        return self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()

    def _wake_next(self) -> None:
        while self._waiters and not self._waiters.popleft().wake():
            pass


class RLock(Lock):
    _real = type(threading.RLock())  # type: ignore[assignment]

    def __init__(self) -> None:
        super().__init__()
        self._owner: object = None
        self._depth = 0

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        if not (self._is_owned() or super().acquire(blocking, timeout)):
            return False
        self._owner, self._depth = _lock_owner(), self._depth + 1
        return True

    def release(self) -> None:
        if not self._is_owned():
            raise RuntimeError("cannot release un-acquired lock")
        self._depth -= 1
        if not self._depth:
            self._owner = None
            super().release()

    # `threading.Condition` uses these three.
    def _is_owned(self) -> bool:
        return self._owner == _lock_owner()

    def _release_save(self) -> int:
        depth, self._depth = self._depth, 1
        self.release()
        return depth

    def _acquire_restore(self, depth: int) -> None:
        self.acquire()
        self._depth = depth


class Condition(threading.Condition, metaclass=AlsoReal):
    _real = threading.Condition

    def __init__(self, lock: Any = None) -> None:
        super().__init__(RLock() if lock is None else lock)  # type: ignore[arg-type]


def _sleep(real_sleep: Callable[[Any], None], seconds: Any, /) -> None:
    if hasattr(type(seconds), "__index__"):
        seconds = operator.index(seconds)
    if not (isinstance(seconds, int | float) and 0 <= seconds < _LONGEST_SLEEP):
        real_sleep(seconds)  # this raises Python's own error, in a replay too
    elif scheduler.is_idle or not _may_let_others_run():
        scheduler.channel.tape.sleep(seconds)
    elif seconds:
        scheduler.wait(Waiter(), time.monotonic() + seconds)
    else:
        scheduler.yield_to_others(poll=True)


def _lock_owner() -> object:
    return scheduler.current if scheduler.is_on_its_thread() else _thread.get_ident()


def _task_thread() -> Any:
    return scheduler.current.thread if scheduler.is_on_its_thread() else None


@wraps(threading.current_thread)
def _current_thread() -> Any:
    return _task_thread() or _real_current_thread()


@wraps(threading.get_ident)
def _get_ident() -> int:
    return int(thread.ident) if (thread := _task_thread()) else _thread.get_ident()


def _may_let_others_run() -> bool:
    """A package that waits may hold a real lock, which another task would block on for good."""
    return scheduler.is_on_its_thread() and is_working_for_snippet()


def _lock_to_wait_on() -> object:
    return Lock() if _may_let_others_run() else _thread.allocate_lock()


def install() -> None:
    # Events, semaphores, barriers, queues and futures all wait in `Condition.wait`, on a new lock.
    vars(threading)["_allocate_lock"] = _lock_to_wait_on
    vars(_threading_local)["current_thread"] = _current_thread
    replace_functions(time, {"sleep": partial(_sleep, time.sleep)})
    stand_in(queue, SimpleQueue=vars(queue)["_PySimpleQueue"])
    stand_in(
        threading,
        Lock=Lock,
        RLock=RLock,
        Condition=Condition,
        local=_threading_local.local,
        current_thread=_current_thread,
        get_ident=_get_ident,
    )
