"""Runs a worker, which serves one queue until it gets SIGINT or SIGTERM."""

import asyncio
import os
import signal
import socket
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from typing import Any

import anyio
from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.worker import (
    FixedSizeSlotSupplier,
    PollerBehaviorSimpleMaximum,
    UnsandboxedWorkflowRunner,
    Worker,
    WorkerTuner,
)

import orchestrator._core.conversation.turn  # noqa: F401  (loading it later would hold up the heartbeats)
from orchestrator._core.runtime import Runtime
from orchestrator._records.text import listed
from orchestrator._temporal import workflows
from orchestrator._temporal.caller.queues import TemporalQueues
from orchestrator._temporal.client import SECONDS_TO_STOP, TemporalClient
from orchestrator._temporal.worker.attempt import WorkerAttempt
from orchestrator._temporal.worker.call_processor import CallProcessor
from orchestrator._temporal.worker.hosted_agent import AgentRegistry
from orchestrator._temporal.worker.slots import Slots
from sandbox.embedding import task_group

_FASTEST_HEARTBEAT = timedelta(seconds=0.1)
_SECONDS_TO_FINISH = 20
# Only one poll is open at a time. If a worker freezes or loses its network, each poll that it left
# open can still be given a call, which is then delayed by 5 s.
_POLLS = PollerBehaviorSimpleMaximum(1)


async def serve(
    runtime: Runtime,
    registry: AgentRegistry,
    *,
    queue: str,
    slots: int,
    heartbeat: float,
    say: Callable[[str], object],
) -> None:
    assert isinstance(runtime.queues, TemporalQueues)
    temporal = runtime.queues.client
    name = f"{socket.gethostname()}:{os.getpid()}"
    private_queue = f"orchestrator-worker-{temporal.database.owner}"
    processor = CallProcessor(runtime, temporal.database, registry, name, private_queue)
    supplier = Slots(slots)
    temporal.lend_slot = supplier.lend
    workflows.CallWorkflow.heartbeat = timedelta(seconds=heartbeat)

    @activity.defn(name=workflows.ANSWER)
    async def answer(call: str) -> None:
        # Temporal cancels an activity with asyncio's own cancellation, which an anyio shield does
        # not stop. So the work has a separate task, and this only waits for it.
        attempt = WorkerAttempt(call, via_private_queue=activity.info().task_queue == private_queue)
        runtime.spawn(partial(processor.answer, attempt))
        with supplier.occupy() if attempt.via_private_queue else nullcontext():
            await _heartbeat(attempt, lambda: runtime.spawn(partial(processor.cancel, attempt)))

    @activity.defn(name=workflows.STOP)
    async def stop(agent: str, call: str) -> None:
        await processor.stop(agent, call)

    async with runtime.on_callers_loop(), task_group() as tasks:
        tasks.start_soon(processor.watch_calls)
        tasks.start_soon(processor.watch_agents)
        client = await temporal.connect()
        workflow_worker = _workflow_worker(client, queue)
        activity_workers = _activity_workers(client, [answer, stop], queue, private_queue, supplier)
        async with task_group() as polling:
            with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
                for worker in (workflow_worker, *activity_workers):
                    polling.start_soon(_poll, worker, temporal)
                say(f"{name} serves {listed(registry.names)} on the queue {queue}.")
                await anext(signals)
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            say(f"Stopping. Calls have {_SECONDS_TO_FINISH} s to finish, or until a second signal.")
            await asyncio.gather(*(worker.shutdown() for worker in activity_workers))
            # Workflows are served a little longer, because this may be the last worker that can
            # tell the callers that their calls have ended.
            await anyio.sleep(SECONDS_TO_STOP)
            await workflow_worker.shutdown()
        tasks.cancel_scope.cancel()


async def _poll(worker: Worker, temporal: TemporalClient) -> None:
    try:
        await worker.run()
    except RuntimeError as error:
        raise temporal.failure(error) from error


def _workflow_worker(client: Client, queue: str) -> Worker:
    return Worker(
        client,
        task_queue=queue,
        workflows=[workflows.CallWorkflow, workflows.StopWorkflow],
        workflow_runner=UnsandboxedWorkflowRunner(),
        # A cached workflow would be offered first to the worker that cached it, even a dead one.
        max_cached_workflows=0,
        workflow_task_poller_behavior=_POLLS,
    )


def _activity_workers(
    client: Client, activities: list[Any], queue: str, private_queue: str, slots: Slots
) -> list[Worker]:
    """Make one worker for the shared queue, and one for this process's private queue.

    The private queue gets the calls to the agents that this process has in memory.
    """
    worker = partial(
        Worker,
        client,
        activities=activities,
        activity_task_poller_behavior=_POLLS,
        max_heartbeat_throttle_interval=_FASTEST_HEARTBEAT,  # `_heartbeat` sets the pace
        graceful_shutdown_timeout=timedelta(seconds=_SECONDS_TO_FINISH),
    )
    unused = FixedSizeSlotSupplier(1)
    tuner = WorkerTuner.create_composite(
        activity_supplier=slots,
        workflow_supplier=unused,
        local_activity_supplier=unused,
        nexus_supplier=unused,
    )
    return [
        worker(task_queue=queue, tuner=tuner),
        worker(task_queue=private_queue, max_concurrent_activities=100_000),
    ]


async def _heartbeat(attempt: WorkerAttempt, on_cancel: Callable[[], object]) -> None:
    """Tell Temporal that an attempt is alive, until it is done."""
    # The workflow may have run on a worker with another setting, so its timeout decides.
    timeout = activity.info().heartbeat_timeout or workflows.LATENESS
    interval = max(timeout - workflows.LATENESS, _FASTEST_HEARTBEAT)
    try:
        while not attempt.done.is_set():
            with anyio.move_on_after(interval.total_seconds()):
                await attempt.done.wait()
                break
            activity.heartbeat()
    except asyncio.CancelledError:
        details = activity.cancellation_details()
        if details and details.cancel_requested:
            on_cancel()
        else:  # this worker is shutting down, or Temporal has given up on it
            attempt.abandon()
        await attempt.done.wait()
        raise
    if attempt.abandoned:
        why = str(attempt.failure or "another worker has taken it over")
        # BENIGN keeps Temporal from logging a failure that has already been logged.
        raise ApplicationError(why, category=ApplicationErrorCategory.BENIGN)
