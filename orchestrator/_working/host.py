"""Answers the calls that Temporal hands to a worker, and keeps the agents that outlive one."""

from contextlib import suppress
from functools import partial

import anyio

from orchestrator._definitions.errors import Refusal, StoreError
from orchestrator._delegating.frame import logger
from orchestrator._delegating.jobs import STOPPED, Deadline, end_all
from orchestrator._remote.messages import Reply, Request
from orchestrator._runtime.engine import Engine
from orchestrator._store import calls, conversations
from orchestrator._store.transaction import Transaction
from orchestrator._working.attempt import Attempt
from orchestrator._working.guests import Guest, admit_root, admit_sub_agent
from orchestrator._working.roster import Roster

_MOST_TAKES = 10  # it may be the call that kills them
_SECONDS_BETWEEN_ROUNDS = 1
# A caller that has only lost its connection to the store is back sooner than this.
_ROUNDS_FOR_A_CALLER_TO_RETURN = 4


class Host:
    def __init__(self, engine: Engine, roster: Roster, name: str, home: str) -> None:
        assert engine.store
        self._engine = engine
        self._database = engine.store.database
        self._roster = roster
        self._name = name
        self._home = home
        self._guests: dict[str, Guest] = {}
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
            if attempt.guest:
                await self._dismiss(attempt.guest)
        finally:
            self._attempts.discard(attempt)
            attempt.done.set()

    async def stop(self, agent: str, call: str) -> None:
        """End what one call left running; or, with no call, the agent."""
        if guest := self._guests.get(agent):
            if call:
                await end_all(guest.leftovers.pop(call, ()))
                await guest.journal.save()
            else:
                await self._dismiss(guest)

    async def make_rounds(self) -> None:
        """End the work that nobody wants any more, where Temporal could not say so."""
        while True:
            await anyio.sleep(_SECONDS_BETWEEN_ROUNDS)
            if self._guests:
                with suppress(StoreError):
                    await self._make_round(list(self._guests.values()), list(self._attempts))

    async def _answer(self, attempt: Attempt, taken: calls.Taken) -> None:
        if taken.times > _MOST_TAKES:
            given_up = Reply.lost(f"{_MOST_TAKES} workers in turn failed at it")
            await self._database.write(given_up.to(attempt.call))
            return
        request, deadline = Request.decoded(taken.request), Deadline(taken.seconds_left)
        try:
            guest = await self._guest_for(attempt, request, taken)
            reply = await attempt.take_turn(self._engine, guest, request, deadline, self._name)
        except Refusal as refusal:
            reply = Reply.cancel(refusal.reason)
        except StoreError:
            raise
        except Exception as error:
            if not attempt.guest:  # so there is no turn to show for it
                logger.warning("a call to %s is refused: %s", request.who.agent, error)
            reply = Reply.error(error)
        if not attempt.abandoned and not attempt.reply:
            await self._database.write(reply.to(attempt.call))
        if attempt.guest and (request.last or attempt.abandoned):
            await self._dismiss(attempt.guest)

    async def _guest_for(self, attempt: Attempt, request: Request, taken: calls.Taken) -> Guest:
        guest, line = self._guests.get(request.id), request.line
        if guest and attempt.at_home and not guest.resident.retired:
            return guest
        if line and not await self._is_alive(line.caller):
            raise Refusal(STOPPED)
        if guest:
            await self._abandon(guest)  # another worker may have had it since
        if line:
            guest = await admit_sub_agent(self._engine, self._roster, request, attempt.call)
        else:
            guest = await admit_root(self._engine, self._roster, request, taken)
        self._guests[request.id] = guest
        return guest

    async def _is_alive(self, caller: int) -> bool:
        for _ in range(_ROUNDS_FOR_A_CALLER_TO_RETURN):
            if await self._database.read(lambda transaction: transaction.living([caller])):
                return True
            await anyio.sleep(_SECONDS_BETWEEN_ROUNDS)
        return False

    async def _make_round(self, guests: list[Guest], attempts: list[Attempt]) -> None:
        runs = {guest.journal.run_of(guest.resident.callee.id) for guest in guests}
        callers = {guest.line.caller for guest in guests if guest.line}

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
        for guest in guests:
            is_orphan = guest.line and guest.line.caller not in living
            guest.times_orphaned = guest.times_orphaned + 1 if is_orphan else 0
            if guest.resident.retired:
                continue
            if guest.journal.claim_id not in claims:
                self._engine.spawn(partial(self._abandon, guest))
            elif guest.times_orphaned >= _ROUNDS_FOR_A_CALLER_TO_RETURN:
                self._engine.spawn(partial(self._dismiss, guest))

    async def _abandon(self, guest: Guest) -> None:
        for attempt in self._attempts:
            if attempt.guest is guest:
                attempt.abandon()
        guest.abandon()
        await self._dismiss(guest)

    async def _dismiss(self, guest: Guest) -> None:
        await end_all([guest.resident])
        if self._guests.get(id := guest.resident.callee.id) is guest:
            del self._guests[id]
