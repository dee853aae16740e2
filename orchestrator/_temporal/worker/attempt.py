"""One attempt by one worker to answer a call. If it fails, Temporal starts another."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import anyio
from opentelemetry import context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from orchestrator._core.tree.cancellation import STOPPED
from orchestrator._core.tree.scope import Scope
from orchestrator._limits.turn_budgets import SharedTimeout
from orchestrator._records.errors import CancelCall, StoreError
from orchestrator._records.outcome import Cancel, Ok
from orchestrator._records.trace import merge_waits
from orchestrator._temporal.messages import CallRequest, Reply
from orchestrator._temporal.sent_events import sending_events
from orchestrator._temporal.worker.hosted_agent import HostedAgent, root_scope_for


class WorkerAttempt:
    def __init__(self, call: str, *, via_private_queue: bool) -> None:
        self.call = call
        self.via_private_queue = via_private_queue
        """Whether the call came on this worker's private queue, for an agent that it has run."""
        self.hosted: HostedAgent | None = None
        self.abandoned = False
        self.reply: Reply | None = None
        """The reply, once it is on its way to the store."""
        self.failure: Exception | None = None
        """The error that kept this attempt from replying. A later attempt may still succeed."""
        self.done = anyio.Event()
        self._cancelled = False
        self._suspended = False
        self._starting = anyio.CancelScope()
        self._root: Scope | None = None

    @property
    def is_at_work(self) -> bool:
        return not (self._cancelled or self.reply)

    def cancel(self) -> None:
        """Stop the turn, because the caller no longer wants its result."""
        self._cancelled = True
        self._starting.cancel()
        if self._root:
            self._root.host_call.job.abort()

    def suspend(self) -> None:
        """Stop the turn and keep it as it is, for whoever resumes its caller."""
        self._suspended = True
        if self.hosted:
            self.hosted.suspend()
        self.cancel()

    def abandon(self) -> None:
        """Stop the turn and save nothing more, so that another worker can resume the call."""
        self.abandoned = True
        self.cancel()
        if self.hosted:
            self.hosted.abandon()

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Let `cancel` end the start of a submitted run, which may be waiting for a rate limit."""
        with self._starting:
            yield
        if self._starting.cancelled_caught:
            raise CancelCall(STOPPED)

    async def take_turn(
        self,
        hosted: HostedAgent,
        request: CallRequest,
        deadline: SharedTimeout,
        worker: str,
        take: int,
    ) -> Reply:
        self.hosted, self._root = hosted, (root := root_scope_for(hosted.run, request, self.call))
        root.host_call.details["worker"] = worker
        merge_waits(hosted.start_details, into=root.host_call.details)
        if self.abandoned:
            self.abandon()
        elif self._suspended:
            self.suspend()
        elif self._cancelled:
            self.cancel()

        def reply_for(outcome: Ok | Cancel) -> Reply:
            leftovers = bool(root.background) and not request.last
            if leftovers:
                hosted.background_work[self.call] = root.background
            reply = Reply(outcome.value) if outcome.ok else Reply.cancel(outcome.reason)
            return replace(reply, leftovers=leftovers, files=outcome.files, removed=outcome.removed)

        async def save_with_last_step(reply: Reply) -> None:
            """Save the reply with the turn's last step, so that a crash cannot separate the two.

            Another task's save can come between them only while a large reply is being encoded. A
            crash just then ends the call as `interrupted`.
            """
            reply = replace(reply, exposed_by=root.exposure.sources)
            was_stopped = reply.reason and reply.reason["error"] == STOPPED.error
            if not (was_stopped and hosted.checkpointer.is_handing_over):
                reply = replace(reply, turn=request.turn)
            hosted.checkpointer.include(await reply.to(self.call, request.reference.dataframes))
            self.reply = reply

        async def turn() -> Ok | Cancel:
            try:
                async with sending_events(
                    hosted.checkpointer.database, root.host_call, request.caller, take
                ):
                    hold = root.host_call.resumption.holding_deadline
                    with deadline.enforced(hold), _under_callers_span(request):
                        task = await request.task_for(hosted.mailbox.target)
                        outcome = await hosted.run.delegator.ask(hosted.mailbox, task, root)
            except CancelCall as cancel:
                outcome = Cancel(cancel.reason)
            except StoreError:
                hosted.abandon()
                raise
            except Exception as error:
                await save_with_last_step(Reply.error(error))
                raise
            if not root.host_call.error:
                await save_with_last_step(reply_for(outcome))
            return outcome

        outcome = await hosted.run.perform(root, turn, ends_run=False)
        return self.reply or reply_for(outcome)


@contextmanager
def _under_callers_span(request: CallRequest) -> Iterator[None]:
    """Make the caller's OpenTelemetry span the parent of the spans that start in this block."""
    headers = request.caller.span if request.caller else {}
    token = context.attach(TraceContextTextMapPropagator().extract(headers))
    try:
        yield
    finally:
        context.detach(token)
