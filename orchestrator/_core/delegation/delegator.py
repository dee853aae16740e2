"""The one path to an agent. Calls from snippets, from models and from the host all pass here."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar, cast

import anyio.lowlevel

from orchestrator._core.delegation.agent_calls import (
    NOT_REPEATED,
    Admission,
    Release,
    admit_new_agent,
    admit_restored_agent,
    approve_call,
    create_agent,
    reported,
    take_turn,
)
from orchestrator._core.delegation.mailbox import Mailbox
from orchestrator._core.tree.approvals import decided_in_place
from orchestrator._core.tree.call_records import CallRecords, PausedAgent
from orchestrator._core.tree.cancellation import STOPPED, Job
from orchestrator._core.tree.protocols import AgentFactory, RunningAgent
from orchestrator._core.tree.scope import Scope
from orchestrator._limits.tree_limits import cancelling_if_refused
from orchestrator._limits.turn_budgets import Reservation, SharedTimeout, TurnBudgets
from orchestrator._records.approvals import ApprovalRequest
from orchestrator._records.bounds import MAX_QUEUED
from orchestrator._records.errors import CancelCall, Paused, QueueFull
from orchestrator._records.outcome import Cancel, Ok
from orchestrator._records.reason import Reason
from orchestrator._records.trace import Node, count_children
from orchestrator._spec.reading.agent_spec import Target
from orchestrator._spec.reading.attachments import NO_ATTACHMENTS, Attachments, with_exposure
from orchestrator._spec.reading.tasks import task_by_name, task_preview
from sandbox.embedding import MemoryAccount, in_slices, task_group

T = TypeVar("T")

_BEHIND_A_PAUSE = Reason(
    "stopped", "The agent paused for a person in an earlier turn, so this cast was not delivered."
)


@dataclass(frozen=True)
class _Message:
    """A task that has its reservation in the budgets, and its place in a mailbox."""

    mailbox: Mailbox
    task: Any
    reservation: Reservation
    job: Job
    while_queued: ExitStack
    call_id: str
    is_cast: bool


class Delegator:
    """Makes the calls of one caller: of one turn of an agent, or of one run's host.

    An agent's call has a `call_id`. If it pauses, it raises `Paused`, and resumes when it is made
    again with that id. The host's calls have no id, and a pause is their outcome.
    """

    def __init__(
        self,
        agents: AgentFactory,
        budgets: TurnBudgets,
        mailboxes: dict[str, Mailbox],
        records: CallRecords,
    ) -> None:
        self._agents = agents
        self.budgets = budgets
        self.mailboxes = mailboxes
        """The caller's own long-lived agents, by id. It can reach no others."""
        self.records = records

    # Most turns call no agent, so the locks are made when they are first needed.
    @cached_property
    def starting(self) -> anyio.Lock:
        """Is held from counting the long-lived agents until one more has started."""
        return anyio.Lock(fast_acquire=True)

    @cached_property
    def _admitting(self) -> anyio.Lock:
        return anyio.Lock(fast_acquire=True)

    async def call(
        self,
        target: Target,
        task: Any,
        caller: Scope,
        deadline: SharedTimeout | None = None,
        call_id: str = "",
        exposed_by: tuple[str, ...] | None = None,
    ) -> Ok | Cancel:
        """Start a fresh agent, give it one turn, and close it.

        `exposed_by` is the caller's exposure when it wrote the task, if that was earlier than now.
        """
        task = with_exposure(task, caller.exposure.sources if exposed_by is None else exposed_by)
        while True:
            earlier, hold = self.records.get(call_id), caller.host_call.resumption.holding_deadline
            try:
                with (
                    caller.child("agent", target.name, task_preview(task), call_id) as scope,
                    deadline.enforced(hold, earlier.seconds) if deadline else nullcontext(),
                ):
                    task, begin = await approve_call(target, task, scope, self.records)
                    agent, reservation, release = await (
                        self._readmit(target, scope)
                        if earlier.agent
                        else self._admit(target, begin, scope)
                    )
                    async with self._closing_unless_paused(agent, target, release, call_id):
                        answer = await take_turn(
                            self._agents, agent, task, reservation, scope, self.records
                        )
                        return reported(answer, scope)
            except CancelCall as cancel:
                if not (call_id and await decided_in_place(cancel, caller)):
                    return reported(_outcome_of(cancel, scope), scope)

    async def call_all(
        self,
        calls: Sequence[tuple[Target, Any]],
        caller: Scope,
        at_once: int | None,
        convert: Callable[[Ok | Cancel], T],
        timeout: float | None = None,
        call_id: str = "",
    ) -> list[T]:
        """Call fresh agents side by side, within one `timeout`. They are admitted in order.

        Each outcome is given to `convert` as it comes, so that only what is needed of it is kept.
        With a `call_id` that must be plain data, which is recorded. If some of the calls pause, the
        others run on, and `Paused` is raised at the end.
        """
        outcomes: dict[int, T] = {}
        pending: dict[int, list[ApprovalRequest]] = {}
        waiting = iter(enumerate(calls))
        deadline = SharedTimeout(timeout) if timeout else None
        exposed_by = caller.exposure.sources

        async def outcome_of(part: str, target: Target, task: Any) -> T:
            if finished := self.records.get(part).finished:
                return cast(T, finished.result)
            outcome = await self.call(target, task, caller, deadline, part, exposed_by)
            result = await in_slices(convert, outcome)
            if part:
                await self.records.finish(part, target.name, task_by_name(target, task), result)
            return result

        async def call_the_next_ones() -> None:
            for index, (target, task) in waiting:
                try:
                    outcomes[index] = await outcome_of(
                        call_id and f"{call_id}.{index}", target, task
                    )
                except Paused as paused:
                    pending[index] = paused.pending
                await caller.run.checkpointer.save()
                # A refused call awaits nothing, so a long list of them would block the event loop.
                await anyio.lowlevel.checkpoint()

        async with task_group() as tasks:
            for _ in range(min(len(calls), at_once or len(calls))):
                tasks.start_soon(call_the_next_ones)
        await anyio.lowlevel.checkpoint_if_cancelled()
        if pending:
            raise Paused([request for index in sorted(pending) for request in pending[index]])
        return [outcomes[index] for index in range(len(calls))]

    async def start(
        self,
        target: Target,
        caller: Scope,
        idle_timeout: float | None,
        *,
        stored_id: str | None = None,
        admit: Admission = admit_new_agent,
        after_close: Callable[[], Awaitable[None]] | None = None,
        attachments: Attachments = NO_ATTACHMENTS,
    ) -> Mailbox:
        """Start a long-lived agent, or restore the one with `stored_id`. It may raise `CancelCall`.

        If `idle_timeout` is `None`, the agent's own setting applies.
        """
        try:
            async with admit(caller) as release:
                agent = create_agent(
                    self._agents, target, caller, long_lived=True, stored_id=stored_id
                )
                async with AsyncExitStack() as unless_started:
                    await agent.open(caller)
                    unless_started.push_async_callback(agent.aclose)
                    is_sent_nothing = stored_id and caller.depth >= 0
                    sources = () if is_sent_nothing else caller.exposure.sources
                    agent.attach(attachments | Attachments(exposed_by=sources))
                    unless_started.pop_all()
        except CancelCall as cancel:
            _trace_refusal(caller, target, None, cancel.reason)
            raise
        return self.keep(agent, target, release, caller, idle_timeout, after_close)

    def keep(
        self,
        agent: RunningAgent,
        target: Target,
        release: Release,
        caller: Scope,
        idle_timeout: float | None = None,
        after_close: Callable[[], Awaitable[None]] | None = None,
    ) -> Mailbox:
        """Give an agent a mailbox, which makes it long-lived."""
        mailbox = Mailbox(agent, target, idle_timeout or agent.spec.config.idle_timeout)
        # The agent may far outlive this turn, so `on_close` must not keep `self` or `caller` alive.
        mailboxes, checkpointer = self.mailboxes, caller.run.checkpointer

        async def on_close() -> None:
            if mailbox.expired:
                checkpointer.record_expired(agent.id)
            release()
            if after_close:
                await after_close()
            if mailboxes.get(agent.id) is mailbox:
                del mailboxes[agent.id]
            untrack()

        mailboxes[agent.id] = mailbox
        untrack = caller.track(mailbox)
        caller.run.spawn(partial(mailbox.serve, on_close))
        return mailbox

    async def ask(
        self, mailbox: Mailbox, task: Any, caller: Scope, call_id: str = ""
    ) -> Ok | Cancel:
        """Send a message to a long-lived agent, and wait for the turn that answers it."""
        while True:
            try:
                message = self._post(mailbox, task, caller, call_id)
            except CancelCall as cancel:
                return _trace_refusal(caller, mailbox.target, task, cancel.reason)
            try:
                return await self._deliver(message, caller)
            except Paused as paused:
                if not await decided_in_place(paused, caller):
                    raise

    def cast(
        self,
        mailbox: Mailbox,
        task: Any,
        caller: Scope,
        size: int = 0,
        on_end: Callable[[Ok | Cancel | Exception | None], None] | None = None,
    ) -> Cancel | None:
        """Send a message to a long-lived agent, without waiting. Return a cancel if refused.

        `size` is the bytes that the task counts towards `max_tree_memory`, until its turn ends.
        `on_end` is then given its outcome or its error, or `None` if it was cancelled. Without
        `on_end`, an error goes to the host's call.
        """
        if mailbox.full:
            raise QueueFull(
                f"{mailbox.target.name} already has {MAX_QUEUED} messages waiting: "
                "wait for it with a call before sending more"
            )
        if self.records.is_busy(mailbox.agent.id) and not mailbox.busy:
            raise Paused([])  # the message is sent once that agent's paused turn has resumed
        memory = MemoryAccount(caller.memory)
        try:
            with cancelling_if_refused():
                memory.take(size)
            message = self._post(mailbox, task, caller, is_cast=True)
        except CancelCall as cancel:
            memory.give_back()
            return _trace_refusal(caller, mailbox.target, task, cancel.reason)

        async def deliver_in_background() -> None:
            ending: Ok | Cancel | Exception | None = None
            try:
                ending = await self._deliver(message, caller)
                await caller.run.checkpointer.save()
            except Exception as error:
                ending = error
            finally:
                if on_end:
                    on_end(ending)
                elif isinstance(ending, Exception):
                    caller.host_call.fail(ending)
                memory.give_back()
                untrack()

        untrack = caller.track(message.job)
        caller.run.spawn(deliver_in_background)
        return None

    @asynccontextmanager
    async def _closing_unless_paused(
        self, agent: RunningAgent, target: Target, release: Release, call_id: str
    ) -> AsyncIterator[None]:
        is_paused = False
        try:
            yield
        except Paused:
            is_paused = True
            self.records.paused_agents[call_id or agent.id] = PausedAgent(agent, target, release)
            raise
        finally:
            if not is_paused:
                try:
                    await agent.aclose()
                finally:
                    release()

    async def _admit(
        self, target: Target, begin: Callable[[], Awaitable[None]] | None, scope: Scope
    ) -> tuple[RunningAgent, Reservation, Release]:
        # Admission can wait, and then fail. Calls go through it one at a time, so that none is
        # refused for want of a reservation that another is about to give back.
        with scope.host_call.resumption.interruptible():
            async with self._admitting:
                reservation = self._reserve(target, scope)
                try:
                    async with admit_new_agent(scope) as release:
                        agent = create_agent(self._agents, target, scope, long_lived=False)
                        if begin:
                            await begin()
                        return agent, reservation, release
                except BaseException:
                    reservation.refund()
                    raise

    async def _readmit(
        self, target: Target, scope: Scope
    ) -> tuple[RunningAgent, Reservation, Release]:
        """Bring back the agent of a call that resumes: from memory, or else from the store."""
        reservation = self._reserve(target, scope, scope.call_id)
        if paused := self.records.paused_agents.pop(scope.call_id, None):
            return paused.agent, reservation, paused.release
        with scope.host_call.resumption.guard():
            async with admit_restored_agent(scope) as release:
                id = self.records.get(scope.call_id).agent
                agent = create_agent(self._agents, target, scope, long_lived=False, stored_id=id)
                await agent.open(scope)
                return agent, reservation, release

    def _post(
        self, mailbox: Mailbox, task: Any, caller: Scope, call_id: str = "", is_cast: bool = False
    ) -> _Message:
        """Put a message in a mailbox. It blocks those behind it until `_deliver` has run."""
        if mailbox.stopped:
            raise CancelCall(STOPPED)
        task = with_exposure(task, caller.exposure.sources)
        reservation, while_queued = self._reserve(mailbox.target, caller, call_id), ExitStack()
        checkpointer = caller.run.checkpointer
        if checkpointer.is_durable and (is_cast or mailbox.busy):
            placeholder = _placeholder(mailbox, task, caller, is_cast)
            while_queued.enter_context(checkpointer.record_queued(placeholder))
        return _Message(mailbox, task, reservation, mailbox.post(), while_queued, call_id, is_cast)

    def _reserve(self, target: Target, scope: Scope, call_id: str = "") -> Reservation:
        ledgers, earlier = self.budgets.ledgers_for(target), self.records.get(call_id)
        if earlier.ended:
            raise CancelCall(NOT_REPEATED)
        if earlier.agent:
            return Reservation(ledgers, earlier.seconds)
        if not scope.parent and scope.host_call.seconds_used is not None:
            return Reservation(ledgers, scope.host_call.seconds_used)
        scope.check_spending()
        return Reservation(ledgers)

    async def _deliver(self, message: _Message, caller: Scope) -> Ok | Cancel:
        """Wait until a message is first in its mailbox, and then run its turn in this task."""
        mailbox, task, target = message.mailbox, message.task, message.mailbox.target
        has_node = started = False
        try:
            with message.job.running():
                await mailbox.wait_until_first(message.job)
                message.while_queued.close()
                has_node, details = True, _details_of(message.is_cast)
                shown = task_preview(task)
                with caller.child("agent", target.name, shown, message.call_id, **details) as scope:
                    scope.in_a_cast |= message.is_cast and caller.depth >= 0
                    if self.records.is_busy(mailbox.agent.id, but_for=message.call_id):
                        raise CancelCall(_BEHIND_A_PAUSE) if message.is_cast else Paused([])
                    if scope.answers_the_host and scope.host_call.check_delivery:
                        scope.host_call.check_delivery()
                    task, begin = await approve_call(target, task, scope, self.records)
                    if begin:
                        await begin()
                    started = True
                    answer = await take_turn(
                        self._agents, mailbox.agent, task, message.reservation, scope, self.records
                    )
                    return answer if message.is_cast else reported(answer, scope)
        except CancelCall as cancel:
            outcome = _outcome_of(cancel, scope)
            return outcome if message.is_cast else reported(outcome, scope)
        finally:
            mailbox.remove(message.job)
            if not started:
                message.while_queued.close()
                message.reservation.refund()
                top_id = caller.top_id or mailbox.agent.id
                caller.run.checkpointer.record_refund(message.reservation.ledgers, top_id)
        # The job was aborted, which ends the `with` block above and raises nothing.
        return Cancel(STOPPED) if has_node else _trace_refusal(caller, target, task, STOPPED)


def _placeholder(mailbox: Mailbox, task: Any, caller: Scope, is_cast: bool) -> Scope:
    """Stand in for the turn of a message that still waits in a mailbox."""
    id, above = mailbox.agent.id, caller.node
    details = {"conversation": id, **_details_of(is_cast)}
    name, preview = mailbox.target.name, task_preview(task)
    node = Node("agent", name, above.trace_id, None, time.time(), preview, details)
    position, top_id = count_children(above), caller.top_id or id
    return replace(caller, node=node, parent=caller, position=position, ledgers=(), top_id=top_id)


def _details_of(is_cast: bool) -> dict[str, Any]:
    return {"cast": True} if is_cast else {}


def _outcome_of(cancel: CancelCall, scope: Scope) -> Cancel:
    if isinstance(cancel, Paused) and scope.call_id:
        raise cancel
    reason = replace(cancel.reason, message=scope.run.secrets.hide_in_text(cancel.reason.message))
    return Cancel(reason, **scope.outcome_fields)


def _trace_refusal(caller: Scope, target: Target, task: Any, reason: Reason) -> Cancel:
    with caller.child("agent", target.name, task_preview(task)) as scope:
        scope.node.fail(reason.error, reason.message)
    return Cancel(reason, trace=scope.node)
