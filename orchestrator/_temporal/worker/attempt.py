"""One worker's go at one call."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import anyio
from opentelemetry import context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from pydantic import TypeAdapter

from orchestrator._core.scope import Scope
from orchestrator._limits.deadline import Deadline
from orchestrator._records.errors import CancelCall, ConfigError, StoreError
from orchestrator._records.outcome import Cancel, Ok
from orchestrator._temporal.messages import Reply, Request
from orchestrator._temporal.worker.hosted_agent import HostedAgent, root_scope_for

_ANYTHING: TypeAdapter[Any] = TypeAdapter(Any)


class Attempt:
    def __init__(self, call: str, *, at_home: bool) -> None:
        self.call = call
        self.at_home = at_home
        """Whether it came by this worker's own queue, and so means an agent that is here."""
        self.hosted: HostedAgent | None = None
        self.abandoned = False
        self.reply: Reply | None = None
        """If it has gone into the turn's last step."""
        self.failure: Exception | None = None
        """What kept it from replying, which another attempt may get past."""
        self.done = anyio.Event()
        self._cancelled = False
        self._root: Scope | None = None

    def cancel(self) -> None:
        """The caller wants no more of it."""
        self._cancelled = True
        if self._root:
            self._root.host_call.job.abort()

    def abandon(self) -> None:
        """Another worker is to go on with it."""
        self.abandoned = True
        self.cancel()
        if self.hosted:
            self.hosted.abandon()

    async def take_turn(
        self, hosted: HostedAgent, request: Request, deadline: Deadline, worker: str
    ) -> Reply:
        self.hosted, self._root = hosted, (root := root_scope_for(hosted.run, request, self.call))
        root.host_call.details["worker"] = worker
        if self.abandoned:
            self.abandon()
        elif self._cancelled:
            self.cancel()

        def reply_for(outcome: Ok | Cancel) -> Reply:
            leftovers = bool(root.background) and not request.last
            if leftovers:
                hosted.leftovers[self.call] = root.background
            if not outcome.ok:
                return Reply.cancel(outcome.reason, leftovers=leftovers)
            return Reply(
                outcome.value if request.caller else _to_read_back(outcome.value),
                leftovers=leftovers,
            )

        def with_the_last_step(reply: Reply) -> None:
            """So that no crash can come between the end of the turn and its result."""
            hosted.checkpointer.include(reply.to(self.call))
            self.reply = reply

        async def turn() -> Ok | Cancel:
            try:
                with deadline.enforced(), _under(request):
                    outcome = await hosted.run.delegator.ask(
                        hosted.mailbox, _task(hosted, request), root
                    )
            except CancelCall as cancel:
                outcome = Cancel(cancel.reason)
            except StoreError:
                hosted.abandon()
                raise
            except Exception as error:
                with_the_last_step(Reply.error(error))
                raise
            if not root.host_call.error:
                with_the_last_step(reply_for(outcome))
            return outcome

        outcome = await hosted.run.perform(root, turn, ends_run=False)
        return self.reply or reply_for(outcome)


def _task(hosted: HostedAgent, request: Request) -> Any:
    try:
        return request.task.for_(hosted.mailbox.target)
    except TypeError as error:
        raise ConfigError(f"the contract differs from the caller's: {error}") from None


def _to_read_back(value: Any) -> Any:
    """A client checks a result against its type again, which goes by a model's aliases."""
    try:
        return _ANYTHING.dump_python(value, by_alias=True, round_trip=True)
    except ValueError:  # such as a cycle, for which the reply has a better message
        return value


@contextmanager
def _under(request: Request) -> Iterator[None]:
    """Make the caller's span the parent of those here."""
    headers = request.caller.span if request.caller else {}
    token = context.attach(TraceContextTextMapPropagator().extract(headers))
    try:
        yield
    finally:
        context.detach(token)
