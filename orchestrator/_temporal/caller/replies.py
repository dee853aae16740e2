"""Waits for a worker's reply to a call."""

from functools import partial

from orchestrator._records.errors import ConfigError, OrchestratorError
from orchestrator._store import calls
from orchestrator._temporal.client import TemporalClient
from orchestrator._temporal.messages import Reply
from sandbox.embedding import in_slices


async def reply_to(temporal: TemporalClient, call: str) -> tuple[Reply, str]:
    """Wait for a call's reply. Return it with the private queue of the worker that took it."""
    database, find = temporal.store.database, partial(calls.find, id=call)
    try:
        failure = await temporal.wait(call)
    except OrchestratorError:
        if (await database.read(find)).reply is None:
            raise
        failure = None
    if (row := await database.read(find)).reply is None:
        # The failure is stored as the reply, so that no worker can take the call late, and everyone
        # who asks for the result gets the same one.
        await database.write(_unanswered(failure, database.name).to(call))
        row = await database.read(find)
    return await in_slices(Reply.decoded, row.reply), row.worker or ""


def _unanswered(failure: str | None, store: str) -> Reply:
    if failure is None:
        return Reply.error(ConfigError(f"the call was not found: give it the same store, {store}"))
    return Reply.lost(failure)
