"""The workflows that Temporal runs. They are given only ids, and the data is in the store.

Workflows that are under way are replayed through this code, so its steps must stay as they are.
"""

from datetime import timedelta
from functools import partial
from typing import ClassVar

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, is_cancelled_exception

ANSWER = "orchestrator.answer"
STOP = "orchestrator.stop"

LATENESS = timedelta(seconds=5)
"""A worker counts as dead when it is this late with a heartbeat, or to take its own call."""
_ONCE = RetryPolicy(maximum_attempts=1)
# A retry does not start the call again, but resumes from the last step in the store. Retries have
# no limit here, so that a call outlasts an outage of the store. The limit is on the attempts that
# reached the store, which counts them.
_ON_ANOTHER_WORKER = RetryPolicy(
    maximum_attempts=0, initial_interval=timedelta(seconds=1), maximum_interval=timedelta(seconds=5)
)


@workflow.defn(name="orchestrator.call")
class CallWorkflow:
    heartbeat: ClassVar[timedelta]
    """The time between a call's heartbeats. A worker sets it as it starts."""

    @workflow.run
    async def run(self, call: str, home: str) -> None:
        """Have a worker answer a call.

        `home` is the private queue of the worker that has the agent in memory, or empty if none
        has. That worker is tried first, and then any worker on the shared queue.
        """
        answer = partial(
            workflow.execute_activity,
            ANSWER,
            call,
            start_to_close_timeout=timedelta(days=365),  # the real deadline is in the store
            heartbeat_timeout=self.heartbeat + LATENESS,
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
        )
        if home:
            try:
                await answer(
                    task_queue=home,
                    schedule_to_start_timeout=LATENESS,
                    retry_policy=_ONCE,
                )
                return
            except ActivityError as error:
                if is_cancelled_exception(error):
                    raise
        await answer(retry_policy=_ON_ANOTHER_WORKER)


@workflow.defn(name="orchestrator.stop")
class StopWorkflow:
    @workflow.run
    async def run(self, agent: str, call: str, home: str) -> None:
        """End what a call to a long-lived agent left running, or the agent if `call` is empty."""
        await workflow.execute_activity(
            STOP,
            args=[agent, call],
            task_queue=home,
            schedule_to_close_timeout=LATENESS,
            retry_policy=_ONCE,
        )
