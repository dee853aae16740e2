"""Waiting for a worker's reply."""

from functools import partial

from orchestrator._definitions.errors import ConfigError
from orchestrator._remote.messages import Reply
from orchestrator._remote.temporal import Temporal
from orchestrator._store import calls


async def reply_to(temporal: Temporal, call: str) -> tuple[Reply, str]:
    """Give the reply, and the own queue of the worker that took the call."""
    failure = await temporal.wait(call)
    database = temporal.store.database
    row = await database.read(partial(calls.find, id=call))
    if row.reply is None:
        # As the reply, so that no straggler can take the call and all who ask hear the same.
        reply = _unanswered(failure, database.name).encoded()
        await database.write(partial(calls.answer, id=call, reply=reply))
        row = await database.read(partial(calls.find, id=call))
    return Reply.decoded(row.reply), row.worker or ""


def _unanswered(failure: str | None, store: str) -> Reply:
    if failure is None:
        return Reply.error(ConfigError(f"the call was not found: give it the same store, {store}"))
    return Reply.lost(failure)
