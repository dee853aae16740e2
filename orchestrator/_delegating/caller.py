"""Every call to an agent passes through here, whether from a snippet, a model or the host."""

import secrets
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import anyio.lowlevel

from orchestrator._definitions.errors import OrchestratorError, Refusal
from orchestrator._definitions.outcome import Cancel, Ok, Outcome
from orchestrator._definitions.plan import Target
from orchestrator._definitions.reason import Reason
from orchestrator._definitions.text import as_text
from orchestrator._delegating.accounts import Accounts, Reservation
from orchestrator._delegating.frame import PREVIEW, Frame
from orchestrator._delegating.jobs import STOPPED, Deadline, Job, end_all
from orchestrator._delegating.protocols import Callee, Script, Standing, Start
from orchestrator._delegating.resident import MAX_QUEUED, Resident
from sandbox._host.concurrency import task_group


class QueueFull(OrchestratorError):
    pass


class Caller:
    """One turn of an agent, or one start by the host, as the place that calls come from."""

    def __init__(
        self, start: Start, standing: Standing, accounts: Accounts, residents: dict[str, Resident]
    ) -> None:
        self._start = start
        self._standing = standing
        self._admitting = anyio.Lock(fast_acquire=True)
        self.accounts = accounts
        self.residents = residents
        """The caller's own long-lived agents. No other id means anything here."""

    async def call(
        self, target: Target, task: Any, frame: Frame, deadline: Deadline | None = None
    ) -> Outcome:
        """Run a fresh agent to its end."""

        async def admit_and_run(inner: Frame) -> Any:
            with deadline.enforced() if deadline else nullcontext():
                # Admission waits for a store, and meanwhile holds a place that it may give back.
                async with self._admitting if frame.run.journal else nullcontext():
                    reservation = Reservation(self.accounts.of(target), inner)
                    try:
                        callee = await self._admit(target, inner, new_id())
                    except BaseException:
                        reservation.refund()
                        raise
                try:
                    return await self._turn(callee, task, reservation, inner, last=True)
                finally:
                    inner.run.gate.release_agent()

        return await traced(frame, target, task, admit_and_run)

    async def call_all(
        self,
        calls: Sequence[tuple[Target, Any]],
        frame: Frame,
        width: int | None,
        timeout: float | None = None,
    ) -> list[Outcome]:
        """Run fresh agents, `width` at a time and `timeout` in all. They are admitted in order."""
        outcomes: dict[int, Outcome] = {}
        waiting = iter(enumerate(calls))
        deadline = Deadline(timeout) if timeout else None

        async def work() -> None:
            for index, (target, task) in waiting:
                outcomes[index] = await self.call(target, task, frame, deadline)
                await frame.save()
                await anyio.lowlevel.checkpoint()  # a refusal awaits nothing

        async with task_group() as tasks:
            for _ in range(min(len(calls), width or len(calls))):
                tasks.start_soon(work)
        await anyio.lowlevel.checkpoint_if_cancelled()
        return [outcomes[index] for index in range(len(calls))]

    async def link(
        self, target: Target, frame: Frame, idle_timeout: float | None, id: str | None = None
    ) -> Resident:
        """Start a long-lived agent, or bring back the one with this id. It may raise `Refusal`."""
        try:
            callee = await self._admit(target, frame, id or new_id(), stored=bool(id))
        except Refusal as refusal:
            refused(frame, target, None, refusal.reason)
            raise
        idle_timeout = idle_timeout or callee.plan.config.idle_timeout
        return self.house(callee, target, frame, idle_timeout, frame.run.gate.release_agent)

    def house(
        self,
        callee: Callee,
        target: Target,
        frame: Frame,
        idle_timeout: float | None,
        release: Callable[[], None] = lambda: None,
    ) -> Resident:
        """Make long-lived an agent that has been admitted, here or by a caller elsewhere."""
        resident = Resident(callee, target, idle_timeout)
        # Not `self` or the frame, which the agent may far outlive.
        residents, journal = self.residents, frame.run.journal

        def on_end() -> None:
            if residents.get(callee.id) is resident:
                del residents[callee.id]
            if journal and resident.expired:
                journal.disown(callee.id)
            release()

        residents[callee.id] = resident
        frame.track(resident)
        frame.run.spawn(partial(resident.live, on_end))
        return resident

    async def ask(self, resident: Resident, task: Any, frame: Frame) -> Outcome:
        """Send a message, and wait for the turn that answers it."""
        try:
            _, deliver = self._post(resident, task, frame)
        except Refusal as refusal:
            return refused(frame, resident.target, task, refusal.reason)
        return await deliver()

    def cast(self, resident: Resident, task: Any, frame: Frame) -> Cancel | None:
        """Queue a message. Give a cancel if it is refused."""
        if resident.full:
            raise QueueFull(
                f"{resident.target.name} already has {MAX_QUEUED} messages waiting: "
                "wait for it with a call before sending more"
            )
        try:
            job, deliver = self._post(resident, task, frame, unattended=True)
        except Refusal as refusal:
            return refused(frame, resident.target, task, refusal.reason)

        async def unattended() -> None:
            try:
                await deliver()
                await frame.save()
            except Exception as error:
                frame.run.fail(error)
            finally:
                frame.untrack(job)

        frame.track(job)
        frame.run.spawn(unattended)
        return None

    def _post(
        self, resident: Resident, task: Any, frame: Frame, *, unattended: bool = False
    ) -> tuple[Job, Callable[[], Awaitable[Outcome]]]:
        """Reserve a call and a place in the queue. What this gives must then be awaited."""
        if resident.retired:
            raise Refusal(STOPPED)
        reservation = Reservation(self.accounts.of(resident.target), frame)
        waits = unattended or resident.busy
        job, started, queued = resident.post(), False, ExitStack()
        if waits and frame.run.journal:
            queued.enter_context(
                frame.waiting(resident.target.name, as_shown(task), resident.callee.id)
            )

        async def turn(inner: Frame) -> Any:
            nonlocal started
            started = True
            queued.close()
            return await self._turn(resident.callee, task, reservation, inner, last=False)

        async def deliver() -> Outcome:
            try:
                traced_turn = partial(traced, frame, resident.target, task, turn)
                outcome = await resident.deliver(job, traced_turn)
            finally:
                if not started:
                    queued.close()
                    reservation.refund()
            return outcome if started else refused(frame, resident.target, task, STOPPED)

        return job, deliver

    async def _turn(
        self, callee: Callee, task: Any, reservation: Reservation, frame: Frame, *, last: bool
    ) -> Any:
        frame.ledgers += tuple(reservation.ledgers)
        frame.node.details["conversation"] = callee.id
        if frame.answers_a_call:
            frame.node.details["worker"] = frame.run.worker
        if self._standing.depth < 0:
            frame.headcount = frame.run.headcount(frame.key, callee.id)
        with reservation.timing():
            try:
                return await callee.turn(task, frame, last=last)
            except Refusal:
                raise
            except BaseException:
                await end_all(frame.work)
                raise
            finally:
                frame.note_budgets(reservation.ledgers)

    async def _admit(
        self, target: Target, frame: Frame, id: str, *, stored: bool = False
    ) -> Callee:
        standing = self._standing
        if standing.max_depth is not None and standing.depth >= standing.max_depth:
            message = (
                f"Delegation may go only {standing.max_depth} levels deep. Do this work yourself."
            )
            used = standing.depth
            raise Refusal(Reason("depth_exceeded", message, "max_depth", standing.max_depth, used))
        with ExitStack() as undo:
            if stored and not frame.run.is_new:  # it was counted when it started
                await frame.run.gate.readmit_agent(regardless=bool(frame.run.call))
            else:
                await frame.headcount.admit(standing.max_tree_agents)
                undo.callback(frame.headcount.release)
                await frame.run.gate.admit_agent()
            undo.callback(frame.run.gate.release_agent)
            callee = self._instantiate(target, frame, id)
            if stored:
                await callee.restore(frame)
            undo.pop_all()
        return callee

    def _instantiate(self, target: Target, frame: Frame, id: str) -> Callee:
        context, added = self._standing.context, target.site.context
        try:
            if callable(added):
                with frame.context(context) as callers:
                    added = added(callers)
            context = {**context, **added} if added else context
            return self._start(target, self._standing.below(target.site.plan, context), id)
        except OrchestratorError:
            raise
        except Exception as error:
            raise Refusal(
                Reason.raised("failed", f"{target.name} could not start", error)
            ) from error


def new_id() -> str:
    return f"agent_{secrets.token_hex(16)}"


async def traced(
    frame: Frame, target: Target, task: Any, work: Callable[[Frame], Awaitable[Any]]
) -> Outcome:
    """Run an agent's turn under a node of its own, and turn a refusal into a cancel."""
    try:
        with frame.child("agent", target.name, as_shown(task)) as inner:
            value = await work(inner)
            inner.node.result = as_text(value, PREVIEW)
    except Refusal as refusal:
        return Cancel(refusal.reason, trace=inner.node)
    return Ok(value, trace=inner.node)


def refused(frame: Frame, target: Target, task: Any, reason: Reason) -> Cancel:
    with frame.child("agent", target.name, as_shown(task)) as inner:
        inner.node.fail(reason.error, reason.message)
    return Cancel(reason, trace=inner.node)


def as_shown(task: Any) -> str:
    return "" if task is None else as_text(task.code if isinstance(task, Script) else task, PREVIEW)


def combined(outcomes: list[Outcome]) -> Outcome:
    """All the values in order, or the first cancel in order."""
    cancels = (outcome for outcome in outcomes if not outcome.ok)
    return next(cancels, Ok([outcome.value for outcome in outcomes]))
