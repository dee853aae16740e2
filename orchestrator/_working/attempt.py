"""One worker's go at one call."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import anyio
from opentelemetry import context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from pydantic import TypeAdapter

from orchestrator._definitions.errors import ConfigError, Refusal, StoreError
from orchestrator._definitions.outcome import Cancel, Outcome
from orchestrator._delegating.frame import Frame
from orchestrator._delegating.jobs import Deadline
from orchestrator._remote.messages import Reply, Request
from orchestrator._runtime.engine import Engine
from orchestrator._working.guests import Guest

_ANYTHING: TypeAdapter[Any] = TypeAdapter(Any)


class Attempt:
    def __init__(self, call: str, *, at_home: bool) -> None:
        self.call = call
        self.at_home = at_home
        """Whether it came by this worker's own queue, and so means an agent that is here."""
        self.guest: Guest | None = None
        self.abandoned = False
        self.reply: Reply | None = None
        """If it has gone into the turn's last step."""
        self.failure: Exception | None = None
        """What kept it from replying, which another attempt may get past."""
        self.done = anyio.Event()
        self._cancelled = False
        self._root: Frame | None = None

    def cancel(self) -> None:
        """The caller wants no more of it."""
        self._cancelled = True
        if self._root:
            self._root.run.job.abort()

    def abandon(self) -> None:
        """Another worker is to go on with it."""
        self.abandoned = True
        self.cancel()
        if self.guest:
            self.guest.abandon()

    async def take_turn(
        self, engine: Engine, guest: Guest, request: Request, deadline: Deadline, worker: str
    ) -> Reply:
        self.guest, self._root = guest, (root := guest.root(self.call, request))
        root.run.worker = worker
        if self.abandoned:
            self.abandon()
        elif self._cancelled:
            self.cancel()

        def reply_for(outcome: Outcome) -> Reply:
            leftovers = bool(root.work) and not request.last
            if leftovers:
                guest.leftovers[self.call] = root.work
            if not outcome.ok:
                return Reply.cancel(outcome.reason, leftovers=leftovers)
            return Reply(
                outcome.value if request.line else _to_read_back(outcome.value), leftovers=leftovers
            )

        def with_the_last_step(reply: Reply) -> None:
            """So that no crash can come between the end of the turn and its result."""
            guest.journal.include(reply.to(self.call))
            self.reply = reply

        async def turn() -> Outcome:
            try:
                with deadline.enforced(), _under(request):
                    outcome = await guest.caller.ask(guest.resident, _task(guest, request), root)
            except Refusal as refusal:
                outcome = Cancel(refusal.reason)
            except StoreError:
                guest.abandon()
                raise
            except Exception as error:
                with_the_last_step(Reply.error(error))
                raise
            if not root.run.error:
                with_the_last_step(reply_for(outcome))
            return outcome

        outcome = await engine.run(root, turn, release=False)
        return self.reply or reply_for(outcome)


def _task(guest: Guest, request: Request) -> Any:
    try:
        return request.task.for_(guest.resident.target)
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
    headers = request.line.span if request.line else {}
    token = context.attach(TraceContextTextMapPropagator().extract(headers))
    try:
        yield
    finally:
        context.detach(token)
