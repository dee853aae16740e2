"""The daemon threads that run sync functions. An idle one is used again, and there is no limit.

anyio's threads come from a limited pool, which functions that wait on nested calls could fill,
leaving no thread for those calls. An abandoned anyio thread also delays Python's exit.
"""

import contextvars
import threading
from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import TypeAlias

from sandbox._host.base.errors import SandboxUnavailable
from sandbox._host.base.per_process import PerProcess

_IDLE_SECONDS = 1.0
_QUICK_SECONDS = 0.0003
"""The longest that the event loop waits for a job. Starting a thread holds it up about as long."""

_Jobs: TypeAlias = SimpleQueue[tuple[Callable[[], None], Callable[[], None]]]
"""Gives one thread its next job, and the function that says that it is done."""


class Threads:
    def __init__(self) -> None:
        self._idle: dict[_Jobs, bool] = {}
        """Whoever takes a thread out of this decides what it does next, so no lock is needed."""
        self._last_was_quick = False

    def submit(self, job: Callable[[], None]) -> None:
        """Start a job that raises nothing, in a copy of the current context.

        If jobs have been quick, this waits a moment for it. Waking the event loop afterwards would
        take longer than such a job does.
        """
        try:
            jobs, _ = self._idle.popitem()  # the latest, so that those which are not needed end
        except KeyError:
            jobs = self._start_thread()
        running = threading.Lock()
        running.acquire()
        jobs.put((partial(contextvars.copy_context().run, job), running.release))
        if self._last_was_quick:
            self._last_was_quick = running.acquire(timeout=_QUICK_SECONDS)

    def _start_thread(self) -> _Jobs:
        jobs: _Jobs = SimpleQueue()
        thread = threading.Thread(target=self._serve, args=[jobs], name="sandbox-call", daemon=True)
        try:
            # A thread can inherit its starter's context, and would then keep that alive.
            contextvars.Context().run(thread.start)
        except RuntimeError as error:
            raise SandboxUnavailable(str(error)) from error
        return jobs

    def _serve(self, jobs: _Jobs) -> None:
        while True:
            try:
                job, on_done = jobs.get(timeout=_IDLE_SECONDS)
            except Empty:
                if self._idle.pop(jobs, False):
                    return
                continue  # it has just been taken, and its job is on the way
            started = perf_counter()
            job()
            del job  # an idle thread must not keep the arguments or the result in memory
            self._last_was_quick = perf_counter() - started < _QUICK_SECONDS
            self._idle[jobs] = True
            on_done()


threads = PerProcess(Threads)
