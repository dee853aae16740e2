"""Serves a queue until it is told to stop."""

import asyncio
import os
import signal
import socket
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from functools import partial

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

import orchestrator._core.turn  # noqa: F401  (loading it later would hold up the heartbeats)
from orchestrator._core.runtime import Runtime
from orchestrator._records.text import listed
from orchestrator._temporal import workflows
from orchestrator._temporal.caller.queues import TemporalQueues
from orchestrator._temporal.client import SECONDS_TO_STOP, TemporalClient
from orchestrator._temporal.worker.attempt import Attempt
from orchestrator._temporal.worker.call_processor import CallProcessor
from orchestrator._temporal.worker.registry import AgentRegistry
from orchestrator._temporal.worker.slots import Slots
from sandbox.embedding import task_group

# A cancellation reaches an activity only in the answer to a heartbeat.
_SECONDS_BETWEEN_HEARTBEATS = 0.2
_SECONDS_TO_FINISH = 20
# Each poll that a frozen or unplugged worker left open swallows a call for 5 s.
_POLLS = PollerBehaviorSimpleMaximum(1)


async def serve(
    runtime: Runtime,
    registry: AgentRegistry,
    *,
    queue: str,
    slots: int,
    say: Callable[[str], object],
) -> None:
    assert isinstance(runtime.queues, TemporalQueues)
    temporal = runtime.queues.client
    database = temporal.store.database
    name = f"{socket.gethostname()}:{os.getpid()}"
    home = f"orchestrator-worker-{database.owner}"
    processor, supplier = CallProcessor(runtime, database, registry, name, home), Slots(slots)
    temporal.lend_slot = supplier.lend
    async with runtime.on_callers_loop(), task_group() as tasks:
        tasks.start_soon(processor.make_rounds)
        client = await temporal.connect()
        conductor = _conductor(client, queue)
        answerers = _answerers(
            client, _Activities(runtime, processor, home, supplier), queue, home, supplier
        )
        async with task_group() as polling:
            with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
                for worker in (conductor, *answerers):
                    polling.start_soon(_poll, worker, temporal)
                say(f"{name} serves {listed(registry.names)} on the queue {queue}.")
                await anext(signals)
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            say(f"Stopping. Calls have {_SECONDS_TO_FINISH} s to finish, or until a second signal.")
            await asyncio.gather(*(worker.shutdown() for worker in answerers))
            # No other worker may be left to tell the callers that those calls have ended.
            await anyio.sleep(SECONDS_TO_STOP)
            await conductor.shutdown()
        tasks.cancel_scope.cancel()


async def _poll(worker: Worker, temporal: TemporalClient) -> None:
    try:
        await worker.run()
    except RuntimeError as error:
        raise temporal.failure(error) from error


def _conductor(client: Client, queue: str) -> Worker:
    return Worker(
        client,
        task_queue=queue,
        workflows=[workflows.Call, workflows.Stop],
        workflow_runner=UnsandboxedWorkflowRunner(),
        max_cached_workflows=0,  # a cached one would be offered first to a worker that has died
        workflow_task_poller_behavior=_POLLS,
    )


def _answerers(
    client: Client, activities: "_Activities", queue: str, home: str, slots: Slots
) -> list[Worker]:
    """One for the queue that it shares, and one for the agents that it has in memory."""
    worker = partial(
        Worker,
        client,
        activities=[activities.answer, activities.stop],
        activity_task_poller_behavior=_POLLS,
        max_heartbeat_throttle_interval=timedelta(seconds=_SECONDS_BETWEEN_HEARTBEATS),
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
        worker(task_queue=home, max_concurrent_activities=100_000),
    ]


class _Activities:
    """Temporal cancels these as asyncio does, which no shield stops. So the work runs elsewhere."""

    def __init__(self, runtime: Runtime, processor: CallProcessor, home: str, slots: Slots) -> None:
        self._runtime = runtime
        self._processor = processor
        self._home = home
        self._slots = slots

    @activity.defn(name=workflows.ANSWER)
    async def answer(self, call: str) -> None:
        attempt = Attempt(call, at_home=activity.info().task_queue == self._home)
        self._runtime.spawn(partial(self._processor.answer, attempt))
        with self._slots.occupy() if attempt.at_home else nullcontext():
            await self._attend(attempt)

    async def _attend(self, attempt: Attempt) -> None:
        try:
            while not attempt.done.is_set():
                with anyio.move_on_after(_SECONDS_BETWEEN_HEARTBEATS / 2):
                    await attempt.done.wait()
                    break
                activity.heartbeat()
        except asyncio.CancelledError:
            details = activity.cancellation_details()
            if details and details.cancel_requested:
                attempt.cancel()
            else:  # it is shutting down, or Temporal has given up on this worker
                attempt.abandon()
            await attempt.done.wait()
            raise
        if attempt.abandoned:
            why = str(attempt.failure or "another worker has taken it over")
            raise ApplicationError(why, category=ApplicationErrorCategory.BENIGN)  # it is logged

    @activity.defn(name=workflows.STOP)
    async def stop(self, agent: str, call: str) -> None:
        await self._processor.stop(agent, call)
