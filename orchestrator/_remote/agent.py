"""Stands in its caller's process for a sub-agent that a worker runs."""

from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import anyio
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from orchestrator._definitions.errors import Refusal, StoreError
from orchestrator._definitions.plan import Target
from orchestrator._definitions.settings import given
from orchestrator._delegating.frame import Frame, logger
from orchestrator._delegating.protocols import Standing
from orchestrator._remote.graft import Graft
from orchestrator._remote.messages import Line, Request, SharedLedger, Who, plain_context
from orchestrator._remote.replies import reply_to
from orchestrator._remote.tasks import Task
from orchestrator._remote.temporal import SECONDS_TO_STOP, Temporal
from orchestrator._store import calls
from orchestrator._store.journal import StoreJournal


class RemoteAgent:
    def __init__(
        self,
        temporal: Temporal,
        journal: StoreJournal,
        target: Target,
        standing: Standing,
        id: str,
    ) -> None:
        assert target.site.placement
        self.id = id
        self.plan = target.site.plan
        self._temporal = temporal
        self._database = temporal.store.database
        self._journal = journal
        self._standing = standing
        self._who = Who.of(target)
        self._context = plain_context(standing.context, target.site.name)
        self._queue = target.site.placement.queue
        self._home = ""
        """The own queue of the worker that has it in memory."""
        self._growing: list[Graft] = []
        """The turns that left something running."""

    async def restore(self, frame: Frame) -> None:
        """The worker that takes its next turn will."""

    async def turn(self, task: Any, frame: Frame, *, last: bool) -> Any:
        call, graft = frame.id, Graft(frame, self._journal, self._temporal.tell)
        frame.node.details["queue"] = self._queue
        sent = False
        try:
            await self._send(task, frame, last)
            sent = True
            with self._temporal.lend_slot(frame.run.call):
                reply, worker = await reply_to(self._temporal, call)
        except BaseException:
            await self._withdraw(call, graft, last=last, sent=sent)
            raise
        self._home = "" if last else worker
        self._database.owe(partial(calls.remove, id=call))
        if reply.leftovers:
            self._growing.append(graft)
            frame.track(_Leftovers(frame, partial(self._stop, call)))
        else:
            await _at_any_rate(graft.finish)
        await _at_any_rate(self._catch_up)
        if (outcome := reply.outcome()).ok:
            return outcome.value
        raise Refusal(outcome.reason)

    async def rest(self) -> None:
        """Its worker sees to that."""

    async def close(self) -> None:
        await self._stop("")
        self._home = ""

    async def _send(self, task: Any, frame: Frame, last: bool) -> None:
        for ledger in frame.ledgers:
            ledger.share()
        line, seconds = self._line(frame), frame.most_time_left()
        request = Request(self.id, self._who, Task.of(task), self._context, last, line)
        posting = request.posting(frame.node.input)
        frame.note()
        await frame.save()  # the worker must find the ledgers as they are now
        await self._database.write(lambda tx: calls.post(tx, frame.id, line.run, posting, seconds))
        await self._temporal.start(frame.id, self._queue, self._home, seconds)

    def _line(self, frame: Frame) -> Line:
        standing, limit = self._standing, frame.run.gate.limit
        span: dict[str, str] = {}
        TraceContextTextMapPropagator().inject(span)
        return Line(
            caller=self._database.owner,
            run=self._journal.run_of(frame.top),
            turn=frame.headcount.turn,
            depth=standing.depth,
            max_depth=standing.max_depth,
            max_tree_agents=standing.max_tree_agents,
            ledgers=[SharedLedger(given(x.budget), x.subject, x.key) for x in frame.ledgers],
            rate_limit=given(limit) if limit else None,
            trace_id=frame.node.trace_id,
            span=span,
        )

    async def _withdraw(self, call: str, graft: Graft, *, last: bool, sent: bool) -> None:
        remove = partial(calls.remove, id=call)
        closed: calls.Closed | None = None
        with anyio.move_on_after(SECONDS_TO_STOP, shield=True), suppress(StoreError):
            if not (closed := await self._database.write(remove)):
                return  # it was never posted
        if not closed:  # the store may be the very thing that has failed
            self._database.owe(remove)
            await self._temporal.cancel(call, taken=True)
        elif closed.worker:
            await self._temporal.cancel(call, taken=True)
            self._home = "" if last else closed.worker
            await _at_any_rate(graft.finish)
        else:
            if sent:
                logger.warning("no worker took %s from the queue %r", self.plan.name, self._queue)
            await self._temporal.cancel(call, taken=False)

    async def _stop(self, call: str) -> None:
        if self._home:
            await self._temporal.stop(self.id, call, self._queue, self._home)
            await _at_any_rate(self._catch_up)

    async def _catch_up(self) -> None:
        for graft in self._growing[:]:
            if not await graft.update() and graft in self._growing:
                self._growing.remove(graft)


@dataclass(eq=False)
class _Leftovers:
    """The sub-agents that one turn left on a worker, as work that its caller can end."""

    frame: Frame
    stop: Callable[[], Coroutine[Any, Any, None]]
    _begun: bool = False
    _done: anyio.Event = field(default_factory=anyio.Event)

    def abort(self) -> None:
        if not self._begun:
            self._begun = True
            self.frame.run.spawn(self._end)

    async def wait(self) -> None:
        await self._done.wait()

    async def _end(self) -> None:
        try:
            await self.stop()
        finally:
            self._done.set()


async def _at_any_rate(read: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """What a worker spent must be counted even under cancellation, as long as the store answers."""
    with anyio.CancelScope(shield=True), suppress(StoreError):
        await read()
