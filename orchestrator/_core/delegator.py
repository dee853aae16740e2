"""The one path to an agent. Calls from snippets, from models and from the host all pass here."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, ExitStack, aclosing, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import anyio.lowlevel

from orchestrator._core.admission import Admission, Release, admit_new_agent
from orchestrator._core.cancellation import STOPPED, Job, abort_all
from orchestrator._core.mailbox import MAX_QUEUED, Mailbox
from orchestrator._core.protocols import RunningAgent
from orchestrator._core.scope import Scope
from orchestrator._limits.shared_timeout import SharedTimeout
from orchestrator._limits.tree_memory import TraceMemory, cancelling_if_refused
from orchestrator._limits.turn_budgets import Reservation, TurnBudgets
from orchestrator._records.errors import CancelCall, OrchestratorError, QueueFull
from orchestrator._records.outcome import Cancel, Ok
from orchestrator._records.reason import Reason
from orchestrator._records.text import as_text
from orchestrator._records.trace import PREVIEW_LENGTH
from orchestrator._spec.agent_spec import Target
from orchestrator._spec.attachments import NO_ATTACHMENTS, Attachments
from orchestrator._spec.tasks import task_preview
from sandbox.embedding import MemoryAccount, in_slices, task_group

T = TypeVar("T")


@dataclass(frozen=True)
class _Message:
    """A task that has its reservation in the budgets, and its place in a mailbox."""

    mailbox: Mailbox
    task: Any
    reservation: Reservation
    job: Job
    while_queued: ExitStack


class Delegator:
    """Makes the calls of one caller: of one turn of an agent, or of one run's host."""

    def __init__(self, budgets: TurnBudgets, mailboxes: dict[str, Mailbox]) -> None:
        self.budgets = budgets
        self.mailboxes = mailboxes
        """The caller's own long-lived agents, by id. It can reach no others."""
        self.starting = anyio.Lock(fast_acquire=True)
        """Is held from counting the long-lived agents until one more has started."""
        self._admitting = anyio.Lock(fast_acquire=True)

    async def call(
        self, target: Target, task: Any, caller: Scope, deadline: SharedTimeout | None = None
    ) -> Ok | Cancel:
        """Start a fresh agent, give it one turn, and close it."""
        try:
            with (
                caller.child("agent", target.name, task_preview(task)) as scope,
                deadline.enforced() if deadline else nullcontext(),
            ):
                agent, reservation, release = await self._admit(target, scope)
                try:
                    async with aclosing(agent):
                        return await _take_turn(agent, task, reservation, scope)
                finally:
                    release()
        except CancelCall as cancel:
            return Cancel(cancel.reason, trace=scope.node, files=scope.files)

    async def call_all(
        self,
        calls: Sequence[tuple[Target, Any]],
        caller: Scope,
        at_once: int | None,
        convert: Callable[[Ok | Cancel], T],
        timeout: float | None = None,
    ) -> list[T]:
        """Call fresh agents side by side, within one `timeout`. They are admitted in order.

        Each outcome is given to `convert` as it comes, so that only what is needed of it is kept.
        """
        outcomes: dict[int, T] = {}
        waiting = iter(enumerate(calls))
        deadline = SharedTimeout(timeout) if timeout else None

        async def call_the_next_ones() -> None:
            for index, (target, task) in waiting:
                outcomes[index] = await in_slices(
                    convert, await self.call(target, task, caller, deadline)
                )
                await caller.run.checkpointer.save()
                # A refused call awaits nothing, so a long list of them would block the event loop.
                await anyio.lowlevel.checkpoint()

        async with task_group() as tasks:
            for _ in range(min(len(calls), at_once or len(calls))):
                tasks.start_soon(call_the_next_ones)
        await anyio.lowlevel.checkpoint_if_cancelled()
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
                agent = _create_agent(target, caller, long_lived=True, stored_id=stored_id)
                async with AsyncExitStack() as unless_started:
                    await agent.open(caller)
                    unless_started.push_async_callback(agent.aclose)
                    agent.add_lasting(attachments)
                    unless_started.pop_all()
        except CancelCall as cancel:
            _trace_refusal(caller, target, None, cancel.reason)
            raise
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
        caller.run.runtime.spawn(partial(mailbox.serve, on_close))
        return mailbox

    async def ask(self, mailbox: Mailbox, task: Any, caller: Scope) -> Ok | Cancel:
        """Send a message to a long-lived agent, and wait for the turn that answers it."""
        try:
            message = self._post(mailbox, task, caller, will_wait=mailbox.busy)
        except CancelCall as cancel:
            return _trace_refusal(caller, mailbox.target, task, cancel.reason)
        return await _deliver(message, caller)

    def cast(self, mailbox: Mailbox, task: Any, caller: Scope, size: int = 0) -> Cancel | None:
        """Send a message to a long-lived agent, without waiting. Return a cancel if refused.

        `size` is the bytes that the task counts towards `max_tree_memory`, until its turn ends.
        """
        if mailbox.full:
            raise QueueFull(
                f"{mailbox.target.name} already has {MAX_QUEUED} messages waiting: "
                "wait for it with a call before sending more"
            )
        memory = MemoryAccount(caller.memory)
        try:
            with cancelling_if_refused():
                memory.take(size)
            message = self._post(mailbox, task, caller, will_wait=True)
        except CancelCall as cancel:
            memory.give_back()
            return _trace_refusal(caller, mailbox.target, task, cancel.reason)

        async def deliver_in_background() -> None:
            try:
                await _deliver(message, caller)
                await caller.run.checkpointer.save()
            except Exception as error:
                caller.host_call.fail(error)
            finally:
                memory.give_back()
                untrack()

        untrack = caller.track(message.job)
        caller.run.runtime.spawn(deliver_in_background)
        return None

    async def _admit(
        self, target: Target, scope: Scope
    ) -> tuple[RunningAgent, Reservation, Release]:
        # Admission can wait, and then fail. Calls go through it one at a time, so that none is
        # refused for want of a reservation that another is about to give back.
        async with self._admitting:
            reservation = self._reserve(target, scope)
            try:
                async with admit_new_agent(scope) as release:
                    return _create_agent(target, scope, long_lived=False), reservation, release
            except BaseException:
                reservation.refund()
                raise

    def _post(self, mailbox: Mailbox, task: Any, caller: Scope, *, will_wait: bool) -> _Message:
        """Put a message in a mailbox. It blocks those behind it until `_deliver` has run."""
        if mailbox.stopped:
            raise CancelCall(STOPPED)
        reservation, while_queued = self._reserve(mailbox.target, caller), ExitStack()
        if will_wait:
            while_queued.enter_context(
                caller.run.checkpointer.record_queued(
                    caller, mailbox.target, task, mailbox.agent.id
                )
            )
        return _Message(mailbox, task, reservation, mailbox.post(), while_queued)

    def _reserve(self, target: Target, scope: Scope) -> Reservation:
        scope.check_spending()
        return Reservation(self.budgets.ledgers_for(target))


async def _deliver(message: _Message, caller: Scope) -> Ok | Cancel:
    """Wait until a message is first in its mailbox, and then run its turn in the sender's task."""
    mailbox, task, started = message.mailbox, message.task, False
    try:
        with message.job.running():
            await mailbox.wait_until_first(message.job)
            started = True
            message.while_queued.close()
            with caller.child("agent", mailbox.target.name, task_preview(task)) as scope:
                return await _take_turn(mailbox.agent, task, message.reservation, scope)
    except CancelCall as cancel:
        return Cancel(cancel.reason, trace=scope.node, files=scope.files)
    finally:
        mailbox.remove(message.job)
        if not started:
            message.while_queued.close()
            message.reservation.refund()
            top_id = caller.top_id or mailbox.agent.id
            caller.run.checkpointer.record_refund(message.reservation.ledgers, top_id)
    # The job was aborted, which ends the `with` block above and raises nothing.
    return Cancel(STOPPED) if started else _trace_refusal(caller, mailbox.target, task, STOPPED)


async def _take_turn(agent: RunningAgent, task: Any, reservation: Reservation, scope: Scope) -> Ok:
    """Run one turn of an agent under the budgets of its call."""
    scope.ledgers += tuple(reservation.ledgers)
    scope.node.details["conversation"] = agent.id
    if scope.answers_the_host:
        scope.node.details |= scope.host_call.details
    if scope.depth < 0:  # the agent is the root of a tree
        queues = scope.run.runtime.queues
        queues.check(agent.spec)
        scope.agent_counter = queues.agent_counter(scope.turn_id, agent.id)
    own_trace = None if scope.trace_memory else TraceMemory(agent.memory)
    scope.trace_memory = scope.trace_memory or own_trace
    with reservation.timing(), own_trace or nullcontext():
        try:
            scope.enter_agent(agent)
            value = await agent.take_turn(task, scope)
        except CancelCall:
            raise
        except BaseException:  # a deadline, a cancellation, or an error that ends the run
            await abort_all(scope.background)
            raise
        finally:
            scope.show_budgets(reservation.ledgers)
    scope.node.result = as_text(value, PREVIEW_LENGTH)
    return Ok(value, trace=scope.node, files=scope.files)


def _create_agent(
    target: Target, caller: Scope, *, long_lived: bool, stored_id: str | None = None
) -> RunningAgent:
    """Create an agent. This runs the user's code: its `__init__`, and a `context` function."""
    try:
        added = target.callee.context
        if callable(added):
            with caller.user_context() as context:
                added = added(context)
        values = {**caller.context, **added} if added else caller.context
        return caller.run.runtime.create_agent(target, stored_id, values, caller, long_lived)
    except OrchestratorError:
        raise
    except Exception as error:
        reason = Reason.raised("failed", f"{target.name} could not start", error)
        raise CancelCall(reason) from error


def _trace_refusal(caller: Scope, target: Target, task: Any, reason: Reason) -> Cancel:
    with caller.child("agent", target.name, task_preview(task)) as scope:
        scope.node.fail(reason.error, reason.message)
    return Cancel(reason, trace=scope.node)
