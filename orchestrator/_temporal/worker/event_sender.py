"""Passes the events of a call to its caller through the store, while the call runs."""

import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

import anyio

from orchestrator._core.tree.listeners import EventBuffer, Listener
from orchestrator._core.tree.scope import HostCall
from orchestrator._records.errors import StoreError
from orchestrator._store import events
from orchestrator._store.database import Database
from orchestrator._temporal import sent_events
from orchestrator._temporal.client import SECONDS_TO_STOP
from orchestrator._temporal.messages import CallerInfo
from sandbox.embedding import in_slices, task_group

_SECONDS_BETWEEN_BATCHES = 0.05


@asynccontextmanager
async def sending_events(
    database: Database, call: HostCall, caller: CallerInfo | None, take: int
) -> AsyncIterator[None]:
    """If the caller listens, send it the events of this block. The last are sent before it ends."""
    if not (caller and caller.listens):
        yield
        return
    buffer, has_ended = EventBuffer(), anyio.Event()
    call.listener = Listener(buffer.add, caller.wants_deltas)
    sending = anyio.CancelScope(shield=True)

    async def send() -> None:
        with sending:
            for position in itertools.count():
                await buffer.wait()
                is_last = buffer.is_closed
                batch = await in_slices(sent_events.encoded, buffer.take())
                add = partial(events.add, call=call.id, take=take, position=position, batch=batch)
                with suppress(StoreError):  # the turn's next save finds the failure too
                    await database.write(add)
                if is_last:
                    return
                with anyio.move_on_after(_SECONDS_BETWEEN_BATCHES):
                    await has_ended.wait()

    async with task_group() as tasks:
        tasks.start_soon(send)
        try:
            yield
        finally:
            buffer.close()
            has_ended.set()
            sending.deadline = anyio.current_time() + SECONDS_TO_STOP
