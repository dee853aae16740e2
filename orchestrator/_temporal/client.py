"""An orchestrator's connection to Temporal."""

import asyncio
import math
import os
import re
import secrets
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import anyio
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client, WorkflowFailureError
from temporalio.common import RetryPolicy
from temporalio.envconfig import ClientConfig
from temporalio.runtime import Runtime, TelemetryConfig
from temporalio.service import RPCError, RPCStatusCode

from orchestrator._core.tree.cancellation import grace_period
from orchestrator._records.errors import ConfigError, OrchestratorError
from orchestrator._store import calls
from orchestrator._store.database import Database
from orchestrator._temporal.messages import Reply, decoded
from orchestrator._temporal.workflows import CallWorkflow, StopWorkflow
from sandbox.embedding import PerProcess, Runner

T = TypeVar("T")

SECONDS_TO_STOP = 1
"""How long a worker is given to confirm that it has stopped."""
_SECONDS_TO_ANSWER = 10
_SECONDS_TO_OUTLIVE_A_DEADLINE = 60

_first_users: dict[Runtime, int] = {}
"""For each default runtime of Temporal's SDK, the id of the process that first used it."""
_own_runtime = PerProcess(lambda: Runtime(telemetry=TelemetryConfig()))


class TemporalClient:
    def __init__(self, address: str, database: Database) -> None:
        if not (isinstance(address, str) and re.fullmatch(r"[^/\s@]+:\d+", address)):
            raise ConfigError('give Temporal\'s address as HOST:PORT, such as "localhost:7233"')
        self.database = database
        self.lend_slot: Callable[[str], AbstractContextManager[object]] = nullcontext
        """On a worker, a call enters this to lend its slot while it waits for another call."""
        self._address = address
        self._client: Client | None = None

    async def connect(self) -> Client:
        async def connect() -> Client:
            # A namespace, TLS and an API key come from Temporal's own environment variables.
            settings = ClientConfig.load_client_connect_config(disable_file=True)
            settings["target_host"] = self._address
            limit = timedelta(seconds=_SECONDS_TO_ANSWER)
            try:
                with anyio.fail_after(_SECONDS_TO_ANSWER):
                    client = await Client.connect(**settings, runtime=_sdk_runtime())
                exists = DescribeNamespaceRequest(namespace=client.namespace)
                await client.workflow_service.describe_namespace(exists, timeout=limit)
            except TimeoutError:
                raise self.failure(TimeoutError("the connection timed out")) from None
            except (RuntimeError, RPCError) as error:
                raise self.failure(error) from error
            return client

        self._client = self._client or await _on_asyncio(connect)
        return self._client

    async def start(
        self, call: str, queue: str, private_queue: str = "", seconds: float = math.inf
    ) -> None:
        """Have a worker answer a call that is already in the store."""
        # A request that was abandoned could arrive after the one that ends its workflow.
        async with grace_period(SECONDS_TO_STOP):
            await self._start(CallWorkflow.run, [call, private_queue], call, queue, seconds)

    async def reply_to(self, call: str) -> tuple[Reply, str]:
        """Wait for a call's reply. Return it with the private queue of the worker that took it."""
        database, find = self.database, partial(calls.find, id=call)
        try:
            failure = await self._wait(call)
        except OrchestratorError:
            if (await database.read(find)).reply is None:
                raise
            failure = None
        if (row := await database.read(find)).reply is None:
            # The failure is stored as the reply, so that no worker can take the call late, and
            # everyone who asks for the result gets the same one.
            missed = ConfigError(f"the call was not found: give it the same store, {database.name}")
            reply = Reply.error(missed) if failure is None else Reply.lost(failure)
            await database.write(await reply.to(call))
            row = await database.read(find)
        return await decoded(row.reply, Reply), row.worker or ""

    async def cancel(self, call: str, *, taken: bool) -> None:
        """End the workflow of a call that has already been withdrawn from the store.

        Errors are ignored, because the withdrawal alone is enough to make a worker stop.
        """
        with anyio.move_on_after(SECONDS_TO_STOP, shield=True), suppress(OrchestratorError):
            if taken:
                await self._ask(lambda client: client.get_workflow_handle(call).cancel())
                await self._wait(call)
            else:
                # Cancelling a workflow needs a worker and there may be none, so it is terminated.
                await self._ask(lambda client: client.get_workflow_handle(call).terminate())

    async def stop(self, agent: str, call: str, queue: str, private_queue: str) -> None:
        """Have a worker end what `call` left running, or the whole agent if `call` is empty."""
        with anyio.move_on_after(SECONDS_TO_STOP, shield=True), suppress(OrchestratorError):
            id = f"stop_{secrets.token_hex(12)}"
            await self._start(StopWorkflow.run, [agent, call, private_queue], id, queue, 0)
            await self._wait(id)

    def failure(self, cause: Exception) -> OrchestratorError:
        # The text of a connection failure is a dump of nested Rust errors. Only the innermost
        # message is useful.
        *_, why = str(cause), *re.findall(r'message: "(.*?)"', str(cause))
        return OrchestratorError(f"Temporal at {self._address} cannot be used: {why}")

    async def _wait(self, call: str) -> str | None:
        """Wait until a call's workflow has ended. If the workflow failed, return the reason."""
        try:
            await self._ask(lambda client: client.get_workflow_handle(call).result())
        except WorkflowFailureError as failure:
            cause: BaseException = failure
            while cause.__cause__:
                cause = cause.__cause__
            return str(cause)
        return None

    async def _start(
        self, workflow: Any, args: list[str], id: str, queue: str, seconds: float
    ) -> None:
        # The time limit keeps the workflows of dead callers from piling up on a queue that nobody
        # serves.
        limit = max(seconds, 0) + _SECONDS_TO_OUTLIVE_A_DEADLINE
        await self._ask(
            lambda client: client.start_workflow(
                workflow,
                args=args,
                id=id,
                task_queue=queue,
                execution_timeout=timedelta(seconds=limit) if limit < 1e9 else None,
                task_timeout=timedelta(seconds=5),
                retry_policy=RetryPolicy(maximum_attempts=1),
                rpc_timeout=timedelta(seconds=_SECONDS_TO_ANSWER),
            )
        )

    async def _ask(self, request: Callable[[Client], Awaitable[T]]) -> T:
        client = await self.connect()
        try:
            return await _on_asyncio(lambda: request(client))
        except RPCError as error:
            if error.status == RPCStatusCode.NOT_FOUND:
                raise OrchestratorError(
                    f"Temporal at {self._address} has no record of that call in the namespace "
                    f"{client.namespace!r}. It went to another one, or this one has lost its data."
                ) from error
            raise self.failure(error) from error


def _sdk_runtime() -> Runtime:
    """Return the SDK's default runtime, unless its threads were left behind at a fork."""
    default = Runtime.default()
    is_inherited = _first_users.setdefault(default, os.getpid()) != os.getpid()
    return _own_runtime.get() if is_inherited else default


async def _on_asyncio(work: Callable[[], Awaitable[T]]) -> T:
    """Run `work` on an asyncio loop, because Temporal's client does not run on trio."""
    is_asyncio = anyio.get_cancelled_exc_class() is asyncio.CancelledError
    return await (work() if is_asyncio else Runner().run(work))
