"""Waiting for a worker's reply."""

from functools import partial

from orchestrator._records.errors import ConfigError, OrchestratorError
from orchestrator._store import calls
from orchestrator._temporal.client import TemporalClient
from orchestrator._temporal.messages import Reply


async def reply_to(temporal: TemporalClient, call: str) -> tuple[Reply, str]:
    """Give the reply, and the own queue of the worker that took the call."""
    database, find = temporal.store.database, partial(calls.find, id=call)
    try:
        failure = await temporal.wait(call)
    except OrchestratorError:
        if (await database.read(find)).reply is None:
            raise
        failure = None
    if (row := await database.read(find)).reply is None:
        # As the reply, so that no straggler can take the call and all agent ask hear the same.
        await database.write(_unanswered(failure, database.name).to(call))
        row = await database.read(find)
    return Reply.decoded(row.reply), row.worker or ""


def _unanswered(failure: str | None, store: str) -> Reply:
    if failure is None:
        return Reply.error(ConfigError(f"the call was not found: give it the same store, {store}"))
    return Reply.lost(failure)
