"""All that Temporal runs. It is given only ids: what they stand for is in the store.

Workflows that are under way are replayed through this code, so its steps must stay as they are.
"""

from datetime import timedelta
from functools import partial

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, is_cancelled_exception

ANSWER = "orchestrator.answer"
STOP = "orchestrator.stop"

_SILENCE_OF_THE_DEAD = timedelta(seconds=5)
_ONCE = RetryPolicy(maximum_attempts=1)
# No attempt starts again: each goes on from the last step in the store. They have no limit here,
# so that a call outlasts an outage of the store. The store counts those that reached it.
_ON_ANOTHER_WORKER = RetryPolicy(
    maximum_attempts=0, initial_interval=timedelta(seconds=1), maximum_interval=timedelta(seconds=5)
)


@workflow.defn(name="orchestrator.call")
class Call:
    @workflow.run
    async def run(self, call: str, home: str) -> None:
        """`home` is the own queue of the worker that has the agent in memory, if one does."""
        answer = partial(
            workflow.execute_activity,
            ANSWER,
            call,
            start_to_close_timeout=timedelta(days=365),  # the real deadline is in the store
            heartbeat_timeout=_SILENCE_OF_THE_DEAD,
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
        )
        if home:
            try:
                await answer(
                    task_queue=home,
                    schedule_to_start_timeout=_SILENCE_OF_THE_DEAD,
                    retry_policy=_ONCE,
                )
                return
            except ActivityError as error:
                if is_cancelled_exception(error):
                    raise
        await answer(retry_policy=_ON_ANOTHER_WORKER)


@workflow.defn(name="orchestrator.stop")
class Stop:
    @workflow.run
    async def run(self, agent: str, call: str, home: str) -> None:
        """End what one call to a long-lived agent left running; or, with no call, the agent."""
        await workflow.execute_activity(
            STOP,
            args=[agent, call],
            task_queue=home,
            schedule_to_close_timeout=_SILENCE_OF_THE_DEAD,
            retry_policy=_ONCE,
        )
