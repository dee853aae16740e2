"""Follows the kernel's queue of cells, to stop a cell whose form nobody can reach any longer."""

import contextvars
import functools
import signal
import threading
import time
from dataclasses import dataclass
from typing import Any

from orchestrator._notebook.widgets import ipykernel_internals

Request = dict[str, Any]

_SECONDS_BETWEEN_BATCHES = 0.3
"""Requests that arrive closer together than this come from one command, such as "Run all"."""


@dataclass(frozen=True)
class _Arrival:
    id: str
    batch: int


class Executions:
    """Knows which request is running, and which is the latest for each cell."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._latest: dict[str, _Arrival] = {}
        """By the ids of the cells."""
        self._batches: dict[str, int] = {}
        """The number of each queued request's batch, by the request's id."""
        self._batch, self._batch_ends = 0, 0.0
        # An empty context gives the kernel's latest request, and not that of the current task.
        running = contextvars.Context().run(kernel.get_parent, "shell")
        self._running: str | None = _id_of(running) if _is_a_cell(running) else None
        self._stopped: Request | None = None
        self._first_batch_to_run = 0
        self._should_handle, kernel.should_handle = kernel.should_handle, self._begin
        self._finish_metadata, kernel.finish_metadata = kernel.finish_metadata, self._end
        ipykernel_internals.watch_requests(kernel, self._arrive)
        ipykernel_internals.guard_queue(kernel, self._may_abort_all)

    def was_run_again(self, request: Request) -> bool:
        """Say whether a request's cell has been sent again. It then shows no more of its output."""
        latest = self._latest.get(_cell_of(request))
        return latest is not None and latest.id != _id_of(request)

    def stop(self, request: Request) -> bool:
        """Do as the stop button does, if this request is still running. Say whether it was."""
        if self._running != _id_of(request):
            return False
        if self._stopped is not request:  # a second interrupt would cut the cleanup short
            self._stopped = request
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        return True

    def _arrive(self, request: Request) -> None:
        if _is_a_cell(request):
            now = time.monotonic()
            self._batch += now > self._batch_ends
            self._batches[_id_of(request)] = self._batch
            self._batch_ends = now + _SECONDS_BETWEEN_BATCHES
            self._latest[_cell_of(request)] = _Arrival(_id_of(request), self._batch)

    def _may_abort_all(self) -> bool:
        """Spare the batch that runs a stopped cell again. What was queued before it is aborted."""
        stopped = self._stopped
        if not (stopped and _id_of(stopped) == _id_of(self._kernel.get_parent("shell"))):
            return True
        if not self.was_run_again(stopped):
            return True
        self._first_batch_to_run = self._latest[_cell_of(stopped)].batch
        return False

    def _begin(self, stream: Any, request: Request, client: Any) -> Any:
        if _is_a_cell(request):
            if self._batches.get(_id_of(request), 0) < self._first_batch_to_run:
                ipykernel_internals.abort_request(self._kernel, stream, request, client)
                return False
            self._running = _id_of(request)
        return self._should_handle(stream, request, client)

    def _end(self, request: Request, *arguments: Any) -> Any:
        """Take note of a request that has been run, or aborted."""
        self._batches.pop(_id_of(request), None)
        if self._running == _id_of(request):
            self._running = None
        return self._finish_metadata(request, *arguments)


@functools.cache
def executions_of(kernel: Any) -> Executions:
    """Return the kernel's one `Executions`. It knows only of requests that come after it."""
    return Executions(kernel)


def _is_a_cell(request: Request) -> bool:
    header = request.get("header", {})
    return header.get("msg_type") == "execute_request" and not header.get("subshell_id")


def _id_of(request: Request) -> str:
    return str(request["header"]["msg_id"])


def _cell_of(request: Request) -> str:
    return str((request.get("metadata") or {}).get("cellId"))
