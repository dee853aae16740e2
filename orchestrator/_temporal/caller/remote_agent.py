"""The stand-in, in the caller's process, for a sub-agent that a worker runs."""

import math
from collections.abc import Callable, Coroutine, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import anyio
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from orchestrator._core.tree.exposure import Exposure
from orchestrator._core.tree.scope import Scope, logger
from orchestrator._limits.tree_limits import cancelling_if_refused
from orchestrator._records.errors import CancelCall, Paused, StoreError
from orchestrator._records.outcome import ChangedFiles
from orchestrator._spec.reading.agent_spec import Target
from orchestrator._spec.reading.attachments import NO_ATTACHMENTS, Attachments, attached
from orchestrator._spec.settings import given_fields
from orchestrator._store import calls
from orchestrator._store.checkpointer import checkpointer_of
from orchestrator._store.transaction import Transaction
from orchestrator._temporal.caller.remote_decision import RemoteDecision
from orchestrator._temporal.caller.remote_trace import RemoteTrace
from orchestrator._temporal.client import SECONDS_TO_STOP, TemporalClient
from orchestrator._temporal.messages import (
    LEAVE_SANDBOXES,
    AgentReference,
    CallerInfo,
    CallRequest,
    Reply,
    SharedLedger,
    StoredTask,
    decoded,
    plain_context,
)
from orchestrator._temporal.sent_events import EventReceiver
from sandbox.embedding import MemoryAccount


class RemoteAgent:
    def __init__(
        self,
        temporal: TemporalClient,
        events: EventReceiver,
        target: Target,
        id: str,
        context: Mapping[str, Any],
        caller: Scope,
        long_lived: bool,
        needs: Mapping[str, Any],
    ) -> None:
        self._needs = needs
        assert target.callee.placement
        self.id = id
        self.spec = target.spec
        self.context: Mapping[str, Any] = plain_context(context, target.callee.name)
        self.memory = caller.memory_for(self.spec)
        self.exposure = Exposure()
        self.returns = target.returns
        self.is_paused = False
        self._lasting = NO_ATTACHMENTS
        self._lasting_memory = MemoryAccount(self.memory)
        self._long_lived = long_lived
        self._leaves_sandboxes = False
        self._temporal = temporal
        self._events = events
        self._database = temporal.database
        self._reference = AgentReference.of(target)
        self._queue = target.callee.placement.queue
        self._private_queue = ""
        """The private queue of the worker that has the agent or its guests, if one has."""
        self._unfinished_traces: list[RemoteTrace] = []
        """The traces of the turns that left something running."""
        self._tracked = ExitStack()
        """Closing this untracks what those turns left."""

    async def open(self, scope: Scope) -> None:
        """Do nothing. The worker that takes the next turn starts or restores the agent."""

    def set_paused(self, is_paused: bool) -> None:
        self.is_paused = is_paused

    def attach(self, attachments: Attachments) -> None:
        """Keep them for the worker that takes the first turn."""
        with cancelling_if_refused():
            self._lasting_memory.take(attachments.size)
        self._lasting |= attachments

    async def take_turn(self, task: Any, scope: Scope) -> Any:
        decision = RemoteDecision(self._temporal, self.id, scope)
        async with decision.following():
            call, reply = await self._exchange(task, scope, decision)
            await _even_if_cancelled(decision.catch_up)
            return self._accept(call, reply, scope)

    async def _exchange(
        self, task: Any, scope: Scope, decision: RemoteDecision
    ) -> tuple[str, Reply]:
        call, trace = scope.id, RemoteTrace(scope)
        scope.node.details["queue"] = self._queue
        if scope.is_resumed and (earlier := await self._earlier_reply(scope)):
            return earlier
        sent = False
        try:
            await self._send(task, scope)
            sent = True
            with self._temporal.lend_slot(scope.host_call.id):
                reply, worker = await self._wait_for_reply(scope, trace)
        except BaseException:
            if await decision.take_back():
                self._private_queue = ""
            else:
                await self._withdraw(scope, trace, sent=sent)
            raise
        self._private_queue = worker if self._long_lived or reply.pending else ""
        if reply.leftovers:
            self._unfinished_traces.append(trace)
            self._tracked.callback(scope.track(_BackgroundWork(scope, partial(self._stop, call))))
        else:
            await _even_if_cancelled(trace.finish)
        await _even_if_cancelled(self._update_traces)
        if worker:
            self._forget_lasting()
        return call, reply

    async def _wait_for_reply(self, scope: Scope, trace: RemoteTrace) -> tuple[Reply, str]:
        if not scope.is_followed:
            return await self._temporal.reply_to(scope.id)
        with self._events.receiving(scope.run.spawn, scope.id, trace.follow):
            answered = await self._temporal.reply_to(scope.id)
            await self._events.deliver([scope.id])
        return answered

    async def _earlier_reply(self, scope: Scope) -> tuple[str, Reply] | None:
        """Return the call and the reply that ended this turn, if its caller stopped too soon."""
        if answered := await self._database.write(partial(calls.take_over, agent=self.id)):
            reply = await decoded(answered.reply, Reply)
            if reply.turn == scope.turn_id and not reply.pending:
                return answered.id, reply
        return None

    def _accept(self, call: str, reply: Reply, scope: Scope) -> Any:
        """Return a reply's value, or raise its cancel."""
        checkpointer = checkpointer_of(scope.run)

        def remove(transaction: Transaction) -> None:
            if not checkpointer.is_handing_over:
                calls.remove(transaction, call)

        # The reply is removed by the save that logs it, so that a crash leaves one or the other.
        checkpointer.include(remove)
        self.exposure.add(reply.exposed_by)
        scope.changed_files = ChangedFiles(reply.files, reply.removed, {})
        self.is_paused = bool(reply.pending)
        if (outcome := reply.outcome()).ok:
            return outcome.value
        raise Paused(outcome.pending) if outcome.pending else CancelCall(outcome.reason)

    async def park(self) -> None:
        """Do nothing. The worker that has the agent parks it."""

    def leave_sandboxes(self) -> None:
        self._leaves_sandboxes = True

    async def aclose(self) -> None:
        self._forget_lasting()
        if self._long_lived or not self._leaves_sandboxes:
            await self._stop(LEAVE_SANDBOXES if self._leaves_sandboxes else "")
        self._private_queue = ""
        self._tracked.close()

    def _forget_lasting(self) -> None:
        self._lasting = NO_ATTACHMENTS
        self._lasting_memory.give_back()

    async def _send(self, task: Any, scope: Scope) -> None:
        for ledger in scope.ledgers:
            ledger.share()
        caller, seconds = self._caller_info(scope), scope.most_time_left()
        context, last = dict(self.context), not self._long_lived
        given = attached(task)
        request = CallRequest(
            self.id,
            self._reference,
            StoredTask.of(given.task),
            context,
            last,
            caller,
            attachments=given.attachments,
            lasting=self._lasting,
            turn=scope.turn_id,
            is_resumed=scope.is_resumed,
            **self._needs,
        )
        posting = await request.posting(scope.node.input)
        scope.run.checkpointer.record_scope(scope)
        await scope.run.checkpointer.save()  # the worker must find the ledgers as they are now
        await self._database.write(
            lambda transaction: calls.post(transaction, scope.id, caller.run, posting, seconds)
        )
        await self._temporal.start(scope.id, self._queue, self._private_queue, seconds)

    def _caller_info(self, scope: Scope) -> CallerInfo:
        limit, resumption = scope.run.rate_limiter.limit, scope.host_call.resumption
        span: dict[str, str] = {}
        TraceContextTextMapPropagator().inject(span)
        return CallerInfo(
            caller=self._database.owner,
            run=checkpointer_of(scope.run).root_id(scope.top_id),
            turn=scope.turn_counter.turn_id,
            depth=scope.depth,
            max_depth=scope.agent.max_depth,
            max_tree_agents=scope.agent.max_tree_agents,
            ledgers=[SharedLedger(given_fields(x.budget), x.subject, x.key) for x in scope.ledgers],
            rate_limit=given_fields(limit) if limit else None,
            trace_id=scope.node.trace_id,
            span=span,
            max_tree_memory=None if scope.memory.room == math.inf else int(scope.memory.room),
            in_a_cast=scope.in_a_cast,
            decisions=scope.host_call.decisions,
            approved_tools={
                name: list(each) for name, each in scope.host_call.approved_tools.items()
            },
            listens=scope.is_followed,
            wants_deltas=scope.is_streamed,
            resuming=resumption.request if resumption.is_open else "",
            labels=scope.run.listeners.labels,
        )

    async def _withdraw(self, scope: Scope, trace: RemoteTrace, *, sent: bool) -> None:
        # A worker keeps a cancelled turn as it is, if it finds that the call was only left.
        call, may_resume = scope.id, checkpointer_of(scope.run).is_handing_over
        remove = partial(calls.leave if may_resume else calls.remove, id=call)
        closed: calls.Closed | None = None
        with anyio.move_on_after(SECONDS_TO_STOP, shield=True), suppress(StoreError):
            if not (closed := await self._database.write(remove)):
                return  # the call never reached the store
        # The store did not answer, and its failure may be why the call is being withdrawn.
        if not closed:
            self._database.write_soon(remove)
            await self._temporal.cancel(call, taken=True)
        elif closed.worker:
            await self._temporal.cancel(call, taken=True)
            self._private_queue = closed.worker if self._long_lived else ""
            await _even_if_cancelled(trace.finish)
        else:
            if sent:
                logger.warning("no worker took %s from the queue %r", self.spec.name, self._queue)
            await self._temporal.cancel(call, taken=False)

    async def _stop(self, call: str) -> None:
        if self._private_queue:
            await self._temporal.stop(self.id, call, self._queue, self._private_queue)
            await _even_if_cancelled(self._update_traces)

    async def _update_traces(self) -> None:
        for trace in self._unfinished_traces[:]:
            if not await trace.update() and trace in self._unfinished_traces:
                self._unfinished_traces.remove(trace)


@dataclass(eq=False)
class _BackgroundWork:
    """The sub-agents that one turn left on a worker, in a form that the caller can abort."""

    scope: Scope
    stop: Callable[[], Coroutine[Any, Any, None]]
    _begun: bool = False
    _done: anyio.Event = field(default_factory=anyio.Event)

    def abort(self) -> None:
        if not self._begun:
            self._begun = True
            self.scope.run.spawn(self._end)

    async def wait(self) -> None:
        await self._done.wait()

    async def _end(self) -> None:
        try:
            await self.stop()
        finally:
            self._done.set()


async def _even_if_cancelled(read: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Run `read` shielded, so that a worker's spending is counted unless the store fails."""
    with anyio.CancelScope(shield=True), suppress(StoreError):
        await read()
