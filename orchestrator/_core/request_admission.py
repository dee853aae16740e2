"""Decides when an attempt at a request may be sent, by concurrency, budgets and the rate limit."""

from contextlib import ExitStack
from typing import Any

import anyio.lowlevel

from orchestrator._core.scope import Scope
from orchestrator._limits.fair_semaphore import FairSemaphore
from orchestrator._limits.rate_lines import Refusal, Waiter
from orchestrator._limits.request_places import SETTING
from orchestrator._records.waits import add_wait, recording_wait


async def admit_request(
    turn: Scope, places: FairSemaphore | None, details: dict[str, Any]
) -> ExitStack:
    """Wait until a request may be sent. Closing the stack that is returned gives its place back.

    The waits are recorded in `details`, which is for the request's node. A request that is never
    sent has no node, so its waits go to the turn's.
    """
    held = ExitStack()

    async def try_once() -> Refusal | None:
        # The rate limit is asked last, so that a request counts at the moment when it is sent. If
        # it refuses, the place goes back, because runs with other keys can use it meanwhile.
        if places:
            turn.check_spending()
            if not places.try_acquire():
                with recording_wait(details, SETTING):
                    await places.acquire(turn.run.id)
            held.callback(places.release)
        await anyio.lowlevel.checkpoint_if_cancelled()
        if refusal := await turn.try_spending(requests=1):
            held.close()
        return refusal

    try:
        # Each bound has a line of its own, so that a busy model does not hold up the others.
        kind = ("request", places)
        await turn.run.rate_limiter.admit(kind, Waiter(details, turn.most_time_left), try_once)
        # Past this point, a cancellation is charged as a request in flight.
        await anyio.lowlevel.checkpoint_if_cancelled()
    except BaseException:
        held.close()
        for wait in details.get("waits", ()):
            add_wait(turn.node.details, **wait)
        raise
    return held
