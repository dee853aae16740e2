"""Answers the calls that Temporal hands to a worker, and keeps the agents that outlive one."""

from contextlib import suppress
from functools import partial

import anyio

from orchestrator._core.cancellation import STOPPED, abort_all
from orchestrator._core.runtime import Runtime
from orchestrator._core.scope import logger
from orchestrator._limits.deadline import Deadline
from orchestrator._records.errors import CancelCall, StoreError
from orchestrator._store import calls, conversations
from orchestrator._store.database import Database
from orchestrator._store.transaction import Transaction
from orchestrator._temporal.messages import Reply, Request
from orchestrator._temporal.worker.attempt import Attempt
from orchestrator._temporal.worker.hosted_agent import HostedAgent, host_root, host_sub_agent
from orchestrator._temporal.worker.registry import AgentRegistry

_MOST_TAKES = 10  # it may be the call that kills them
_SECONDS_BETWEEN_ROUNDS = 1
# A caller that has only lost its connection to the store is back sooner than this.
_ROUNDS_FOR_A_CALLER_TO_RETURN = 4


class CallProcessor:
    def __init__(
        self, runtime: Runtime, database: Database, registry: AgentRegistry, name: str, home: str
    ) -> None:
        self._runtime = runtime
        self._database = database
        self._registry = registry
        self._name = name
        self._home = home
        self._hosted: dict[str, HostedAgent] = {}
        self._attempts: set[Attempt] = set()

    async def answer(self, attempt: Attempt) -> None:
        try:
            take = partial(calls.take, id=attempt.call, worker=self._home)
            if taken := await self._database.write(take):
                self._attempts.add(attempt)
                await self._answer(attempt, taken)
        except Exception as error:
            logger.warning("a call is left for another try: %s", error)
            attempt.failure = error
            attempt.abandon()
            if attempt.hosted:
                await self._dismiss(attempt.hosted)
        finally:
            self._attempts.discard(attempt)
            attempt.done.set()

    async def stop(self, agent: str, call: str) -> None:
        """End what one call left running; or, with no call, the agent."""
        if hosted := self._hosted.get(agent):
            if call:
                await abort_all(hosted.leftovers.pop(call, ()))
                await hosted.checkpointer.save()
            else:
                await self._dismiss(hosted)

    async def make_rounds(self) -> None:
        """End the work that nobody wants any more, where Temporal could not say so."""
        while True:
            await anyio.sleep(_SECONDS_BETWEEN_ROUNDS)
            if self._hosted:
                with suppress(StoreError):
                    await self._make_round(list(self._hosted.values()), list(self._attempts))

    async def _answer(self, attempt: Attempt, taken: calls.Taken) -> None:
        if taken.times > _MOST_TAKES:
            given_up = Reply.lost(f"{_MOST_TAKES} workers in turn failed at it")
            await self._database.write(given_up.to(attempt.call))
            return
        request, deadline = Request.decoded(taken.request), Deadline(taken.seconds_left)
        try:
            hosted = await self._hosted_agent_for(attempt, request, taken)
            reply = await attempt.take_turn(hosted, request, deadline, self._name)
        except CancelCall as cancel:
            reply = Reply.cancel(cancel.reason)
        except StoreError:
            raise
        except Exception as error:
            if not attempt.hosted:  # so there is no turn to show for it
                logger.warning("a call to %s is refused: %s", request.reference.agent, error)
            reply = Reply.error(error)
        if not attempt.abandoned and not attempt.reply:
            await self._database.write(reply.to(attempt.call))
        if attempt.hosted and (request.last or attempt.abandoned):
            await self._dismiss(attempt.hosted)

    async def _hosted_agent_for(
        self, attempt: Attempt, request: Request, taken: calls.Taken
    ) -> HostedAgent:
        hosted, caller = self._hosted.get(request.id), request.caller
        if hosted and attempt.at_home and not hosted.mailbox.stopped:
            return hosted
        if caller and not await self._is_alive(caller.caller):
            raise CancelCall(STOPPED)
        if hosted:
            await self._abandon(hosted)  # another worker may have had it since
        if caller:
            hosted = await host_sub_agent(self._runtime, self._registry, request, attempt.call)
        else:
            hosted = await host_root(self._runtime, self._registry, request, taken)
        self._hosted[request.id] = hosted
        return hosted

    async def _is_alive(self, caller: int) -> bool:
        for _ in range(_ROUNDS_FOR_A_CALLER_TO_RETURN):
            if await self._database.read(lambda transaction: transaction.living([caller])):
                return True
            await anyio.sleep(_SECONDS_BETWEEN_ROUNDS)
        return False

    async def _make_round(self, hosted_agents: list[HostedAgent], attempts: list[Attempt]) -> None:
        runs = {hosted.checkpointer.root_id(hosted.mailbox.agent.id) for hosted in hosted_agents}
        callers = {hosted.caller.caller for hosted in hosted_agents if hosted.caller}

        def look(transaction: Transaction) -> tuple[set[str], set[int], set[str]]:
            return (
                conversations.live_claims(transaction, *runs),
                transaction.living(callers),
                calls.waiting(transaction, [attempt.call for attempt in attempts]),
            )

        claims, living, wanted = await self._database.read(look)
        for attempt in attempts:
            if attempt.call not in wanted:
                attempt.cancel()
        for hosted in hosted_agents:
            is_orphan = hosted.caller and hosted.caller.caller not in living
            hosted.times_orphaned = hosted.times_orphaned + 1 if is_orphan else 0
            if hosted.mailbox.stopped:
                continue
            if hosted.checkpointer.claim_id not in claims:
                self._runtime.spawn(partial(self._abandon, hosted))
            elif hosted.times_orphaned >= _ROUNDS_FOR_A_CALLER_TO_RETURN:
                self._runtime.spawn(partial(self._dismiss, hosted))

    async def _abandon(self, hosted: HostedAgent) -> None:
        for attempt in self._attempts:
            if attempt.hosted is hosted:
                attempt.abandon()
        hosted.abandon()
        await self._dismiss(hosted)

    async def _dismiss(self, hosted: HostedAgent) -> None:
        await abort_all([hosted.mailbox])
        if self._hosted.get(id := hosted.mailbox.agent.id) is hosted:
            del self._hosted[id]
