"""The `ThreadPoolExecutor` of snippets, whose workers are tasks."""

import sys
from collections import deque
from collections.abc import Callable
from concurrent import futures
from concurrent.futures.thread import BrokenThreadPool
from contextvars import Context
from functools import partial
from typing import Any, NamedTuple

from sandbox._guest.python.concurrency.scheduler import (
    Cancelled,
    GreenletTask,
    Waiter,
    own_context,
    scheduler,
)
from sandbox._guest.python.concurrency.stand_ins import AlsoReal, is_snippet, stand_in
from sandbox._guest.python.concurrency.threads import TaskThread
from sandbox._guest.python.language.library import Halted

# Python's own default is never below this, and jobs that wait for each other may count on it.
_FEWEST_DEFAULT_WORKERS = 5

busy_executors: dict["ThreadPoolExecutor", None] = {}


class Future(futures.Future[Any], metaclass=AlsoReal):
    _real = futures.Future
    _serial = 0

    def __hash__(self) -> int:
        self._serial = self._serial or scheduler.next_serial()
        return self._serial

    def done(self) -> bool:
        # A snippet that asks in a loop would otherwise never let the job resume.
        if not super().done() and is_snippet(sys._getframe(1)) and scheduler.is_on_its_thread():
            scheduler.yield_to_others(poll=True)
        return super().done()

    def _invoke_callbacks(self) -> None:
        if not scheduler.is_ending:
            super()._invoke_callbacks()  # type: ignore[misc]


class _Job(NamedTuple):
    future: Future
    function: Callable[[], Any]
    context: Context


class _Worker(TaskThread):
    context: Context | None = None
    """The context that the executor's initializer has set up."""


class ThreadPoolExecutor(futures.ThreadPoolExecutor, metaclass=AlsoReal):
    _real = futures.ThreadPoolExecutor

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is ThreadPoolExecutor and not scheduler.is_on_its_thread():
            real = object.__new__(cls._real)
            cls._real.__init__(real, *args, **kwargs)
            return real
        return super().__new__(cls)

    def __init__(
        self,
        max_workers: int | None = None,
        thread_name_prefix: str = "",
        initializer: Callable[..., object] | None = None,
        initargs: tuple[Any, ...] = (),
    ) -> None:
        if max_workers is None:
            max_workers = max(scheduler.channel.calls.at_once, _FEWEST_DEFAULT_WORKERS)
        super().__init__(max_workers, thread_name_prefix, initializer, initargs)
        self.is_awaited_at_end = True
        """Whether a snippet that ends lets these jobs finish first, as a script would."""
        self._set_up = partial(initializer, *initargs) if initializer else None
        self._jobs: deque[_Job] = deque()
        self._idle_workers: list[_Worker] = []
        self._working: dict[GreenletTask, None] = {}
        self.on_idle: list[Callable[[], object]] = []
        """Each is called once, when no job is left."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future:
        if self._broken:
            raise BrokenThreadPool(self._broken)
        if self._shutdown:
            raise RuntimeError("cannot schedule new futures after shutdown")
        job = _Job(Future(), partial(_call, fn, args, kwargs), own_context())
        self._jobs.append(job)
        if scheduler.is_on_its_thread():
            self._add_worker()
        else:
            scheduler.call_from_thread(self._add_worker)
        return job.future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._shutdown = True
        if cancel_futures:
            self._cancel_waiting_jobs()
        if not wait:
            self.is_awaited_at_end = False
        elif self._working and scheduler.is_on_its_thread():
            self.on_idle.append((waiter := Waiter()).wake)
            scheduler.wait(waiter)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if isinstance(error, Cancelled | Halted):
            self.cancel_jobs()  # the task that owns the executor is itself being cancelled
        self.shutdown()

    def cancel_jobs(self) -> None:
        """Cancel the jobs that wait for a worker, and those that are running."""
        self._cancel_waiting_jobs()
        for task in list(self._working):
            scheduler.cancel(task)

    def count_running_jobs(self) -> int:
        return sum(bool(task.greenlet) and not task.is_cancelled for task in self._working)

    def count_waiting_jobs(self) -> int:
        return sum(not job.future.cancelled() for job in self._jobs)

    def _cancel_waiting_jobs(self) -> None:
        while self._jobs:
            future = self._jobs.popleft().future
            future.cancel()
            future.set_running_or_notify_cancel()

    def _add_worker(self) -> None:
        if len(self._working) >= self._max_workers:
            return
        name = f"{self._thread_name_prefix}_{len(self._working)}"
        worker = self._idle_workers.pop() if self._idle_workers else _Worker(name)
        task = GreenletTask(partial(self._work, worker), own_context())
        task.thread, task.on_done = worker, partial(self._remove_worker, task)
        self._working[task] = busy_executors[self] = None
        if scheduler.current is scheduler.main:
            scheduler.resume(task)  # its first call is then under way while the snippet runs
        else:
            scheduler.start_soon(task)

    def _remove_worker(self, task: GreenletTask) -> None:
        del self._working[task]
        self._idle_workers.append(task.thread)
        if self._jobs and not scheduler.is_ending:
            self._add_worker()
        elif not self._working:
            self._cancel_waiting_jobs()
            del busy_executors[self]
            while self.on_idle:
                self.on_idle.pop(0)()

    def _work(self, worker: _Worker) -> None:
        try:
            if self._set_up and worker.context is None:
                self._initialize(worker, self._set_up)
            while self._jobs and not (scheduler.current.is_cancelled or scheduler.channel.halted):
                job = self._jobs.popleft()
                if job.future.set_running_or_notify_cancel():
                    _run(job, job.context if worker.context is None else worker.context)
        except Cancelled:
            pass

    def _initialize(self, worker: _Worker, set_up: Callable[[], object]) -> None:
        context = own_context()
        try:
            context.run(set_up)
        except Exception as error:
            self._broken = f"the executor's initializer failed: {error!r}"  # type: ignore[assignment]
            while self._jobs:
                if (future := self._jobs.popleft().future).set_running_or_notify_cancel():
                    future.set_exception(BrokenThreadPool(self._broken))
        worker.context = context


def _call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def _run(job: _Job, context: Context) -> None:
    try:
        result = context.run(job.function)
    except (Cancelled, Halted):
        job.future.set_exception(futures.CancelledError("the job was cancelled while it ran"))
    except BaseException as error:
        job.future.set_exception(error)
    else:
        job.future.set_result(result)


def install() -> None:
    stand_in(futures, Future=Future, ThreadPoolExecutor=ThreadPoolExecutor)
    stand_in(futures.thread, ThreadPoolExecutor=ThreadPoolExecutor)
