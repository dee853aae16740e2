"""Answers the calls that Temporal gives a worker, and keeps long-lived agents between calls."""

from contextlib import suppress
from functools import partial

import anyio

from orchestrator._core.runtime import Runtime
from orchestrator._core.tree.cancellation import STOPPED, abort_all
from orchestrator._core.tree.scope import logger
from orchestrator._limits.turn_budgets import SharedTimeout
from orchestrator._records.bounds import MAX_WORKER_ATTEMPTS
from orchestrator._records.errors import CancelCall, ConfigError, StoreError
from orchestrator._store import calls, conversations
from orchestrator._store.database import Database
from orchestrator._store.transaction import Transaction
from orchestrator._temporal.messages import LEAVE_SANDBOXES, CallRequest, Reply, decoded
from orchestrator._temporal.worker.attempt import WorkerAttempt
from orchestrator._temporal.worker.hosted_agent import (
    AgentRegistry,
    HostedAgent,
    host_root,
    host_sub_agent,
)

_SECONDS_BETWEEN_LOOKS_AT_CALLS = 0.1
_SECONDS_BETWEEN_CHECKS = 1
_SECONDS_TO_LOOK = 0.5
# A caller that has only lost its connection to the store reconnects within this many checks.
_CHECKS_BEFORE_A_CALLER_IS_DEAD = 4


class CallProcessor:
    def __init__(
        self,
        runtime: Runtime,
        database: Database,
        registry: AgentRegistry,
        name: str,
        private_queue: str,
    ) -> None:
        self._runtime = runtime
        self._database = database
        self._registry = registry
        self._name = name
        self._private_queue = private_queue
        self._hosted: dict[str, HostedAgent] = {}
        self._attempts: set[WorkerAttempt] = set()

    async def answer(self, attempt: WorkerAttempt) -> None:
        try:
            take = partial(calls.take, id=attempt.call, worker=self._private_queue)
            if taken := await self._database.write(take):
                self._attempts.add(attempt)
                await self._answer(attempt, taken)
        except Exception as error:
            logger.warning("a call is left for another try: %s", error)
            attempt.failure = error
            attempt.abandon()
            if attempt.hosted:
                await self._stop_agent(attempt.hosted)
        finally:
            self._attempts.discard(attempt)
            attempt.done.set()

    async def cancel(self, attempt: WorkerAttempt) -> None:
        """End an attempt that nobody waits for. The store says what becomes of its turn."""
        hosted = attempt.hosted

        def look(transaction: Transaction) -> tuple[bool, bool]:
            # The call is read first. If it has gone because its agent was taken over, the claims
            # are then sure to show that.
            may_resume = calls.is_unanswered(transaction, attempt.call)
            return may_resume, bool(hosted and not hosted.is_owned(transaction))

        with anyio.move_on_after(_SECONDS_TO_LOOK), suppress(StoreError):
            may_resume, is_taken_over = await self._database.read(look)
            if is_taken_over:
                attempt.abandon()
            elif may_resume:
                attempt.suspend()
        attempt.cancel()

    async def stop(self, agent: str, call: str) -> None:
        """End what `call` left running, or the whole agent if `call` is empty."""
        if not (hosted := self._hosted.get(agent)):
            if not call:
                self._runtime.kept_sandboxes.end_tree(agent)
        elif call == LEAVE_SANDBOXES:
            await hosted.leave_sandboxes()
            await self._stop_agent(hosted)
        elif call:
            await abort_all(hosted.background_work.pop(call, ()))
            await hosted.checkpointer.save()
        else:
            await self._stop_agent(hosted)

    async def watch_calls(self) -> None:
        """Poll the store, and cancel the attempts whose calls have been withdrawn.

        Temporal says so too, but only in its answer to a heartbeat. This is one query, however many
        calls there are.
        """
        while True:
            await anyio.sleep(_SECONDS_BETWEEN_LOOKS_AT_CALLS)
            if not (attempts := [each for each in self._attempts if each.is_at_work]):
                continue
            with suppress(StoreError):
                ids = [attempt.call for attempt in attempts]
                wanted = await self._database.read(partial(calls.waiting, ids=ids))
                for attempt in attempts:
                    if attempt.is_at_work and attempt.call not in wanted:
                        await self.cancel(attempt)

    async def watch_agents(self) -> None:
        """Poll the store, and stop the agents whose callers have died, or that were taken over."""
        while True:
            await anyio.sleep(_SECONDS_BETWEEN_CHECKS)
            if self._hosted:
                with suppress(StoreError):
                    await self._stop_unwanted_agents(list(self._hosted.values()))

    async def _answer(self, attempt: WorkerAttempt, taken: calls.Taken) -> None:
        if taken.times > MAX_WORKER_ATTEMPTS:
            given_up = Reply.lost(f"{MAX_WORKER_ATTEMPTS} workers in turn failed at it")
            await self._database.write(await given_up.to(attempt.call))
            return
        deadline = SharedTimeout(taken.seconds_left)
        request = await decoded(taken.request, CallRequest)
        try:
            hosted = await self._hosted_agent_for(attempt, request, taken)
            reply = await attempt.take_turn(hosted, request, deadline, self._name, taken.times)
        except CancelCall as cancel:
            reply = Reply.cancel(cancel.reason)
        except StoreError:
            raise
        except Exception as error:
            if not attempt.hosted:  # no turn began, so no trace will show this error
                logger.warning("a call to %s is refused: %s", request.reference.agent, error)
            reply = Reply.error(error)
        if not attempt.abandoned and not attempt.reply:
            attempt.reply = reply
            await self._database.write(await reply.to(attempt.call, request.reference.dataframes))
        if attempt.hosted and (request.last or attempt.hosted.checkpointer.is_handing_over):
            if request.caller and reply.pending:  # a root is resumed by a program, not a worker
                await attempt.hosted.leave_sandboxes()
            await self._stop_agent(attempt.hosted)

    async def _hosted_agent_for(
        self, attempt: WorkerAttempt, request: CallRequest, taken: calls.Taken
    ) -> HostedAgent:
        if request.needs_hook and self._runtime.around_tool_call is None:
            raise ConfigError(
                f"the caller of {request.reference.agent} has a hook around every tool call, and "
                "the worker has none. Define or import the hook in the worker's file, under the "
                "name around_tool_call."
            )
        if request.needs_secrets and not self._runtime.secrets:
            raise ConfigError(
                f"the caller of {request.reference.agent} hides secrets, and the worker has none. "
                "They are never sent, so list them in the worker's file, as secrets = [...]."
            )
        hosted, caller = self._hosted.get(request.id), request.caller
        if hosted and attempt.via_private_queue and not hosted.mailbox.stopped:
            return hosted
        if caller and not await self._is_alive(caller.caller):
            raise CancelCall(STOPPED)
        if hosted:
            # The copy in memory may be stale, if another worker has run the agent since.
            self._abandon(hosted)
            await self._stop_agent(hosted)
        if caller:
            hosted = await host_sub_agent(self._runtime, self._registry, request, attempt.call)
        else:
            with attempt.starting():
                hosted = await host_root(self._runtime, self._registry, request, taken)
        self._hosted[request.id] = hosted
        return hosted

    async def _is_alive(self, caller: int) -> bool:
        for _ in range(_CHECKS_BEFORE_A_CALLER_IS_DEAD):
            if await self._database.read(lambda transaction: transaction.live_owners([caller])):
                return True
            await anyio.sleep(_SECONDS_BETWEEN_CHECKS)
        return False

    async def _stop_unwanted_agents(self, hosted_agents: list[HostedAgent]) -> None:
        runs = {hosted.root_id for hosted in hosted_agents}
        callers = {hosted.caller.caller for hosted in hosted_agents if hosted.caller}

        def look(transaction: Transaction) -> tuple[set[str], set[int]]:
            return conversations.live_claims(transaction, *runs), transaction.live_owners(callers)

        claims, live_owners = await self._database.read(look)
        for hosted in hosted_agents:
            is_orphan = hosted.is_orphan(live_owners)
            hosted.times_orphaned = hosted.times_orphaned + 1 if is_orphan else 0
            if hosted.mailbox.stopped:
                continue
            if hosted.checkpointer.claim_id not in claims:
                self._abandon(hosted)
            elif hosted.times_orphaned >= _CHECKS_BEFORE_A_CALLER_IS_DEAD:
                hosted.suspend()
            else:
                continue
            self._runtime.spawn(partial(self._stop_agent, hosted))

    def _abandon(self, hosted: HostedAgent) -> None:
        for attempt in self._attempts:
            if attempt.hosted is hosted:
                attempt.abandon()
        hosted.abandon()

    async def _stop_agent(self, hosted: HostedAgent) -> None:
        await abort_all([hosted.mailbox])
        if self._hosted.get(id := hosted.mailbox.agent.id) is hosted:
            del self._hosted[id]
