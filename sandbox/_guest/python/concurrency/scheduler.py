"""Runs a snippet's tasks, one at a time, and switches between them when they wait.

A task is a function in a greenlet, and stands for a thread. When it waits, control goes back to
whoever resumed it. The snippet itself is the main task, and when that waits, it resumes the others
and listens to the host.
"""

import _thread
import contextvars
import decimal
import heapq
import itertools
import sys
import threading
import time
from asyncio import _enter_task, _get_running_loop, _leave_task, _set_running_loop, current_task
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from greenlet import getcurrent, greenlet

from sandbox._guest.channel import Channel
from sandbox._guest.python.language.library import Halted
from sandbox._wire.messages import Answer

_Callback = Callable[[], object]
MOST_CANCELLATIONS = 100
"""A task that catches its cancellation this often is never resumed again."""
_STEPS_BETWEEN_POLLS = 200
_LONGEST_WAIT = 3600.0
_SECONDS_BETWEEN_LOOKS_AT_THREADS = 0.002
_SPARE_GREENLETS = 4
_MOST_TASKS_HELD_BACK = 1000


class Timers:
    """Callbacks that are due at a time. Those with the same time are called as they were added."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._queue: list[tuple[float, int]] = []
        self._callbacks: dict[int, _Callback] = {}

    def __bool__(self) -> bool:
        return bool(self._callbacks)

    def add(self, when: float, callback: _Callback) -> int:
        if when != when:
            raise ValueError("Invalid delay: NaN (not a number)")
        number = next(self._numbers)
        heapq.heappush(self._queue, (float(when), number))
        self._callbacks[number] = callback
        return number

    def cancel(self, number: int) -> None:
        self._callbacks.pop(number, None)
        if len(self._queue) > 2 * len(self._callbacks) + 100:
            self._queue = sorted(entry for entry in self._queue if entry[1] in self._callbacks)

    def earliest(self) -> float:
        while self._queue[0][1] not in self._callbacks:
            heapq.heappop(self._queue)
        return self._queue[0][0]

    def fire(self, now: float) -> None:
        while self and self.earliest() <= now:
            self._callbacks.pop(heapq.heappop(self._queue)[1])()

    def clear(self) -> None:
        self._queue.clear()
        self._callbacks.clear()


class Cancelled(BaseException):
    """Unwinds a task whose result is no longer wanted."""


class Deadlock(RuntimeError):
    def __init__(self) -> None:
        super().__init__(
            "this would wait forever: no call is in flight, and every task is waiting for a lock, "
            "a queue, an event or another task. Check that each is released, filled or set, and "
            "that no job waits for a later job of the same executor"
        )


class GreenletTask:
    def __init__(self, function: Callable[[], Any], context: contextvars.Context | None) -> None:
        self.function = function
        self.context = context
        self.is_done = False
        self.thread: Any = None
        """What `threading.current_thread()` gives in this task, if not the real thread."""
        self.loop: Any = None
        """Its event loop, once it has needed one."""
        self.on_done: Callable[[], object] | None = None
        """Is called however the task ends, also if it is cancelled before it starts."""
        self.interruption: BaseException | None = None
        """Is raised in the task when it is next resumed."""
        self.error: BaseException | None = None
        self.is_cancelled = False
        self.cancellations = 0
        self.greenlet: greenlet | None = None
        self.waiter: Waiter | None = None


class Waiter:
    """One wait of the task that creates it."""

    def __init__(self) -> None:
        self.task = scheduler.current
        self.is_over = False
        self.has_expired = False

    def wake(self, *_: object) -> bool:
        """End the wait, from any thread. Return `False` if it was over already."""
        if self.is_over:
            return False
        if not scheduler.is_on_its_thread():
            scheduler.call_from_thread(self.wake)
            return True
        self.is_over = True
        if self.task.waiter is self:
            scheduler.resume_soon(self.task)
        return True

    def expire(self) -> None:
        self.has_expired = self.wake()


class Scheduler:
    channel: Channel

    def __init__(self) -> None:
        self.main = self.current = GreenletTask(lambda: None, None)
        self.timers = Timers()
        self.is_in_use = False
        """Whether this run has left anything that `reset` must clear."""
        self.is_stopping = False
        self.abandoned: list[object] = []
        """What would not stop. It is kept, because collecting it would run its code again."""
        self._thread = _thread.get_ident()
        self._tasks: dict[GreenletTask, None] = {}
        self._ready: deque[Callable[[], object]] = deque()
        self._waiting_for_room: deque[GreenletTask] = deque()
        self._started_with_room = 0
        self._from_threads: deque[Callable[[], object]] = deque()
        self._on_answer: dict[int, Callable[[Answer], object]] = {}
        self._spares: list[greenlet] = []
        self._steps = 0
        self._serial = 0

    @property
    def is_idle(self) -> bool:
        """Whether the snippet is running by itself, with no task, event loop, call or timer."""
        is_busy = self._tasks or self._on_answer or self.timers or self._from_threads
        return not (is_busy or _get_running_loop())

    @property
    def is_ending(self) -> bool:
        """Whether the snippet's code may only be unwound."""
        return self.is_stopping or self.channel.halted

    @property
    def has_tasks(self) -> bool:
        return bool(self._tasks)

    def is_on_its_thread(self) -> bool:
        return _thread.get_ident() == self._thread

    def use(self) -> None:
        self.is_in_use = True
        self.channel.calls.call_in_task = self._call

    def next_serial(self) -> int:
        """Return a number to hash an object by, since its address would differ in a replay."""
        self.is_in_use = True
        self._serial += 1
        return self._serial

    def start_soon(self, task: GreenletTask) -> None:
        self.use()
        self._tasks[task] = None
        self.resume_soon(task)

    def start_when_there_is_room(self, task: GreenletTask) -> None:
        """Start a task that makes a call, unless so many do that it would only take memory."""
        self._waiting_for_room.append(task)
        task.on_done = partial(self._fill_room, freed=1)
        self._fill_room(freed=0)

    def _fill_room(self, freed: int) -> None:
        self._started_with_room -= freed
        room = self.channel.calls.at_once + _MOST_TASKS_HELD_BACK
        if self._waiting_for_room and self._started_with_room < room:
            self._started_with_room += 1
            self.start_soon(self._waiting_for_room.popleft())

    def resume_soon(self, task: GreenletTask) -> None:
        if task is not self.main:
            self._ready.append(partial(self.resume, task))

    def call_from_thread(self, callback: Callable[[], object]) -> None:
        self.is_in_use = True
        self._from_threads.append(callback)

    def resume(self, task: GreenletTask) -> None:
        """Start or continue a task, until it waits or ends. Its error, if any, is raised here."""
        if task.is_done:
            return
        if task.greenlet is None:
            if task.is_cancelled:
                self._finish(task)
                return
            self.use()
            self._tasks[task] = None
            task.greenlet = self._spares.pop() if self._spares else greenlet(self._work)
            task.greenlet.gr_context = task.context
        worker, previous = task.greenlet, self.current
        worker.parent, self.current = getcurrent(), task
        try:
            call_outside_event_loop(worker.switch)
        finally:
            self.current = previous
        if task.is_done:
            if task.greenlet is None and len(self._spares) < _SPARE_GREENLETS:
                worker.gr_context = None
                self._spares.append(worker)
            self._finish(task)
            if task.error is not None:
                try:
                    raise task.error
                finally:
                    task.error = None

    def cancel(self, task: GreenletTask) -> None:
        if not (task.is_done or task.is_cancelled):
            task.is_cancelled = True
            if task.waiter:
                task.waiter.wake()

    def wait(self, waiter: Waiter, deadline: float | None = None) -> bool:
        """Let the other tasks run until `waiter` is woken. Return `False` at the deadline."""
        task, timer = self.current, None
        try:
            self.raise_if_stopped()
            if deadline is not None:
                timer = self.timers.add(deadline, waiter.expire)
            if task is self.main:
                self.run_until(lambda: waiter.is_over)
            elif not waiter.is_over:
                task.waiter = waiter
                _switch_to_parent()
                if task.interruption is not None:
                    raise task.interruption
            self.raise_if_stopped()
        finally:
            waiter.is_over, task.waiter, task.interruption = True, None, None
            if timer is not None:
                self.timers.cancel(timer)
        return not waiter.has_expired

    def yield_to_others(self, *, poll: bool = False) -> None:
        """Let each task that is ready run. With `poll`, first look for an answer or a timer."""
        waiter = Waiter()
        if poll:
            self._steps = _STEPS_BETWEEN_POLLS
        self._ready.append(waiter.wake)
        self.wait(waiter)

    def raise_if_stopped(self) -> None:
        """Raise if the snippet has been halted or the task cancelled.

        A cancelled task may still wait while it handles its first `Cancelled`, so that a `finally`
        block can call the host. If it catches that and keeps on, each further wait raises again.
        """
        task = self.current
        if task.is_cancelled and (
            self.is_stopping or task.cancellations != 1 or not _is_handling_cancellation()
        ):
            task.cancellations += 1
            if task.cancellations > MOST_CANCELLATIONS:
                task.is_done = True
                self.abandoned.append(task.greenlet)
                _switch_to_parent()
            raise Halted if self.channel.halted else Cancelled
        if self.channel.halted:
            raise Halted

    def start_call(
        self, name: str, args: bytes, kwargs: bytes, on_answer: Callable[[Answer], object]
    ) -> int:
        self.raise_if_stopped()
        self.use()
        ticket = self.channel.calls.start(name, args, kwargs)
        self._on_answer[ticket] = on_answer
        return ticket

    def cancel_call(self, ticket: int) -> None:
        if self._on_answer.pop(ticket, None):
            self.channel.calls.cancel(ticket)

    def run_until(self, is_over: Callable[[], bool]) -> None:
        """Run the other tasks. Only the main task may call this."""
        while not is_over():
            if self.channel.halted:
                raise Halted
            if self._ready and self._steps < _STEPS_BETWEEN_POLLS:
                self._steps += 1
                self._ready.popleft()()
            else:
                self._steps = 0
                self._wait_for_event()

    def run_briefly(self) -> None:
        """Let the tasks that are ready take some steps, with no look at the host or the clock."""
        for _ in range(_STEPS_BETWEEN_POLLS // 2):
            if self._ready and not self.channel.halted:
                self._ready.popleft()()

    def stop_all(self) -> None:
        """Unwind each task at once, and do not let it wait again. `is_stopping` must be set."""
        while self._tasks:
            (task := next(reversed(self._tasks))).is_cancelled = True
            try:
                self.resume(task)
            except MemoryError:
                raise
            except BaseException:
                pass  # nothing is left that could receive the task's error

    def reset(self) -> None:
        for ticket in list(self._on_answer):
            self.cancel_call(ticket)
        for leftovers in (self._ready, self._from_threads, self._spares, self.timers):
            leftovers.clear()
        self._steps = self._serial = 0
        self.is_in_use = self.is_stopping = False
        self.channel.calls.call_in_task = None

    def _call(self, name: str, args: bytes, kwargs: bytes) -> Answer:
        if self.is_idle or not self.is_on_its_thread():
            return self.channel.calls.call(name, args, kwargs)
        waiter, answers = Waiter(), []

        def receive(answer: Answer) -> None:
            answers.append(answer)
            waiter.wake()

        ticket = self.start_call(name, args, kwargs, receive)
        try:
            self.wait(waiter)
        finally:
            self.cancel_call(ticket)
        return answers[0]

    def _work(self) -> None:
        """Run one task after another, since making a greenlet takes longer than most steps do."""
        while True:
            task = self.current
            try:
                task.function()
            except BaseException as error:
                task.error = error
            task.is_done, task.greenlet = True, None
            del task
            _switch_to_parent()

    def _finish(self, task: GreenletTask) -> None:
        task.is_done = True
        self._tasks.pop(task, None)
        if task.on_done:
            task.on_done()

    def _wait_for_event(self) -> None:
        # This comes first, so that a thread which ends meanwhile has left its callback by then.
        has_threads = other_threads_exist()
        has_work = bool(self._ready or self._from_threads)
        while self._from_threads:
            self._from_threads.popleft()()
        if self._on_answer or self.timers:
            longest = _SECONDS_BETWEEN_LOOKS_AT_THREADS if has_threads else None
            self._listen_to_host(0 if has_work else longest)
        elif not (has_work or has_threads):
            raise Deadlock
        if has_threads and not (has_work or self._ready):
            # A thread needs the channel for its own calls, and the wait above held it.
            self.channel.tape.sleep(_SECONDS_BETWEEN_LOOKS_AT_THREADS / 2)

    def _listen_to_host(self, seconds: float | None) -> None:
        now = due = 0.0
        if self.timers:
            now = due = time.monotonic()
            seconds = _LONGEST_WAIT if seconds is None else seconds
            if (earliest := self.timers.earliest()) - now <= seconds:
                seconds, due = max(earliest - now, 0), max(earliest, now)
        ended = self.channel.calls.wait(seconds)
        if self.channel.halted:
            raise Halted
        if ended:
            self._on_answer.pop(ended[0])(ended[1])
        self.timers.fire(now if ended else due)


def other_threads_exist() -> bool:
    return _thread._count() > 0 or threading.active_count() > 1


def own_context() -> contextvars.Context:
    """Copy the current context for a task, with a `decimal` context that it can change alone."""
    context = contextvars.copy_context()
    context.run(decimal.setcontext, decimal.getcontext().copy())
    return context


def call_outside_event_loop(function: Callable[[], object]) -> None:
    """Hide the running loop and its current task meanwhile. asyncio keeps them for each thread."""
    if (loop := _get_running_loop()) is None:
        function()
        return
    if task := current_task(loop):
        _leave_task(loop, task)
    _set_running_loop(None)
    try:
        function()
    finally:
        _set_running_loop(loop)
        if task:
            _enter_task(loop, task)


def warn(message: str) -> None:
    scheduler.channel.print(f"Warning: {message}\n".encode(errors="replace"))


def _switch_to_parent() -> None:
    parent = getcurrent().parent
    assert parent is not None
    call_outside_event_loop(parent.switch)


def _is_handling_cancellation() -> bool:
    error = sys.exception()
    while error is not None and not isinstance(error, Cancelled):
        error = error.__context__
    return error is not None


scheduler = Scheduler()
"""A guest has one, as it has one `threading` module and one `asyncio`."""
