"""`Chat`: a conversation that the host program holds with an agent."""

import copy
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic

import anyio

from orchestrator._api.steering import Steerer
from orchestrator._api.stream import Stream
from orchestrator._api.watching import Ending, RecordedTurn, RecordedTurns, Watch
from orchestrator._core.delegation.mailbox import Mailbox
from orchestrator._core.run import PausedRun, Run, conversation_in
from orchestrator._core.runtime import Runtime
from orchestrator._core.tree.cancellation import shielded
from orchestrator._core.tree.exposure import THE_TASK
from orchestrator._core.tree.listeners import Listener
from orchestrator._core.tree.resumption import Resumption
from orchestrator._core.tree.scope import Scope, logger
from orchestrator._limits.ledger import Ledger
from orchestrator._records.approvals import ApprovalRequest, Decision
from orchestrator._records.errors import (
    CancelCall,
    ConfigError,
    OrchestratorError,
    OutcomeError,
    Paused,
)
from orchestrator._records.outcome import Cancel, Ok, ResultT
from orchestrator._records.reason import Reason
from orchestrator._records.trace import NO_USAGE, Usage
from orchestrator._spec.declarations.agent import AgentOrContract
from orchestrator._spec.declarations.budget import Budget
from orchestrator._spec.declarations.contracts import BoundContract
from orchestrator._spec.reading.attachments import with_attachments
from orchestrator._spec.reading.reader import class_of
from orchestrator._spec.reading.tasks import (
    ContinueTurn,
    ScriptTask,
    Steering,
    host_attachments,
    script_for,
    task_for,
)
from orchestrator._spec.settings import given_fields
from sandbox import Mount
from sandbox.embedding import pack, to_plain

if TYPE_CHECKING:
    from pydantic_ai.messages import ModelMessage

_BEFORE_A_PAUSE = Reason(
    "stopped",
    "This message was sent before the chat paused for a person, so it was not delivered, and has "
    "denied nothing. Answer what is pending, and then send it again.",
)


class Chat(Generic[ResultT]):
    """A conversation with an agent, from `Orchestrator.start` or `resume`.

        chat = await orc.start(Planner)
        await chat.call("I need bolts.")
        outcome = await chat.call("What do I need?")

    The agent remembers its earlier turns. If several are sent at once, it takes them in order.
    """

    def __init__(self, run: Run, mailbox: Mailbox, earlier_usage: Usage = NO_USAGE) -> None:
        self._run = run
        self._mailbox = mailbox
        self._in_order = anyio.Lock(fast_acquire=True)
        """Keeps a message from overtaking an earlier one whose files are still being read."""
        self._one_reply_at_a_time = anyio.Lock(fast_acquire=True)
        self._total = Ledger(Budget(), "")
        self._total.charge(earlier_usage)
        self._turns = RecordedTurns(Cancel(Paused(self.pending).reason) if self.pending else None)
        self._steerer = Steerer(mailbox, run.checkpointer)

    def __repr__(self) -> str:
        return f"<Chat {self.id} with {self._mailbox.target.name}>"

    @property
    def id(self) -> str:
        """The conversation's id, by which `Orchestrator.resume` finds it in a store."""
        return self._mailbox.agent.id

    @property
    def messages(self) -> "list[ModelMessage]":
        """A copy of the history so far, as pydantic-ai messages."""
        return conversation_in(self._mailbox).messages

    @property
    def pending(self) -> list[ApprovalRequest]:
        """The calls that wait for a person. There are none unless the last turn has paused."""
        turn = conversation_in(self._mailbox).turn
        return copy.deepcopy(turn.pending) if turn else []

    @property
    def can_continue(self) -> bool:
        """Whether a crash or a shutdown cut the last turn short, so that it can be continued."""
        turn = conversation_in(self._mailbox).turn
        return bool(turn and turn.can_resume and not turn.pending)

    @property
    def usage(self) -> Usage:
        """What all the turns so far have spent, with all their sub-agents."""
        return self._total.usage

    @property
    def steering(self) -> list[str]:
        """The messages from `steer` that the model has yet to be given."""
        return conversation_in(self._mailbox).steering[:]

    async def call(
        self,
        message: Any,
        *,
        inputs: Mapping[str, Any] | None = None,
        files: Mapping[str, bytes | Path | Mount] | None = None,
        untrusted: bool = False,
    ) -> Ok[ResultT] | Cancel:
        """Send a message, and wait for the turn that answers it. It denies all that is `pending`.

        If an earlier turn pauses while the message is queued, it gives the cancel `stopped`.

        Args:
            message: Text or plain data, or a list of those and pydantic-ai's media types.
            inputs: Values that become variables of these names, for the rest of the chat.
            files: Files, folders or mounts for the agent's working folder, which stay there.
            untrusted: Whether strangers can have written the message, its inputs or its files. The
                chat is then exposed from this turn on. See `needs_approval`.

        Returns:
            The agent's answer, or the reason that there is none.

        Raises:
            OrchestratorError: As for `Orchestrator.execute`.
        """
        return await self._ask(task_for(self._mailbox.target, message), inputs, files, untrusted)

    def stream(
        self,
        message: Any,
        *,
        inputs: Mapping[str, Any] | None = None,
        files: Mapping[str, bytes | Path | Mount] | None = None,
        untrusted: bool = False,
    ) -> Stream[ResultT]:
        """Do what `call` does, and give the turn's events as they happen.

        Args:
            message: As for `call`.
            inputs: As for `call`.
            files: As for `call`.
            untrusted: As for `call`.

        Returns:
            A stream, for `async with`. Leaving that block early cancels the turn.
        """
        return Stream(self.call, message, inputs=inputs, files=files, untrusted=untrusted)

    def watch(self) -> Stream[ResultT]:
        """Give the running turn's events from its beginning, and then its outcome.

            async with chat.watch() as stream:
                async for event in stream:
                    await socket.send_json(event.to_dict())

        Leaving the block cancels nothing, and any number of readers can watch at once. A turn that
        resumes after a pause counts as a new one. With no turn running, there are no events, and
        the outcome is the last one's. If this object has had no turn and nothing is pending,
        reading it raises `OrchestratorError`.

        Returns:
            A stream, for `async with`.
        """
        return Watch(self._runtime, self._turns)

    async def steer(self, text: str, *, untrusted: bool = False) -> None:
        """Give the model a message before its next request, without ending the running turn.

        If no turn is running, or it ends first, the message begins one, as `cast` does. It denies
        nothing: a chat that is paused or was cut short keeps it until the turn resumes. It is in
        the store when this returns.

        Args:
            text: The message.
            untrusted: Whether a stranger can have written it. The chat is then exposed at once.

        Raises:
            ConfigError: The message is not text, or the agent has no model.
            OutcomeError: The chat has stopped, or a budget refused the turn that it would begin.
            QueueFull: 100 such messages are already waiting.
            StoreError: The store cannot be written.
        """
        await self._runtime.run(partial(self._steerer.add, text, untrusted, self._begin_steered))

    async def eval(self, code: str, *, inputs: Mapping[str, Any] | None = None) -> Ok | Cancel:
        """Run a script as a turn of this conversation. The model does not see it.

        Args:
            code: The script, in the agent's language.
            inputs: Values that are copied into variables of these names before it runs.

        Returns:
            The script's value, or its error as a cancel.

        Raises:
            OrchestratorError: As for `Orchestrator.eval`.
        """
        return await self._ask(script_for(code), inputs)

    async def cast(
        self,
        message: Any,
        *,
        inputs: Mapping[str, Any] | None = None,
        files: Mapping[str, bytes | Path | Mount] | None = None,
        untrusted: bool = False,
    ) -> None:
        """Queue a message, and do not wait for the answer.

        Args:
            message: As for `call`.
            inputs: As for `call`.
            files: As for `call`.
            untrusted: As for `call`.

        Raises:
            OutcomeError: A budget refused the message, or the chat has stopped.
            QueueFull: 100 messages are already waiting.
            ConfigError: The message, an input or a file cannot be used.
        """
        task = task_for(self._mailbox.target, message)

        async def cast() -> Cancel | None:
            root = self._scope_for_a_message(untrusted, what := f"a cast to {self.id}")
            return self._cast(await self._attached(task, inputs, files), root, what)

        if (cancel := await self._runtime.run(cast)) is not None:
            raise OutcomeError(cancel.reason)

    async def approve(
        self, id: str, *, arguments: Mapping[str, Any] | None = None, for_turn: bool = False
    ) -> Ok[ResultT] | Cancel:
        """Let a pending call run, with the arguments that were shown, and resume the turn.

        If this is cancelled or fails before the call has begun, the request is still pending.

        Args:
            id: The `id` of one of the requests in `pending`.
            arguments: Corrections to some or all of its arguments, by name. They are validated as
                the model's were. The model is told of them, and the trace has both.
            for_turn: Whether to approve all other calls of that name too, until this turn ends.
                A call is still put to you if its agent has since read from another untrusted
                source.

        Returns:
            The turn's next outcome, which may be another pause.

        Raises:
            ConfigError: The corrections are not valid. The request is then still pending.
            OrchestratorError: No such request is pending, or it is a question. Also as for `call`.
        """
        decision = Decision(True, corrections=_packed(arguments))
        return await self._resume(id, decision, "approval", for_turn)

    async def deny(self, id: str, reason: str = "") -> Ok[ResultT] | Cancel:
        """Make a pending call or question fail in its snippet, and resume the turn.

        Args:
            id: The `id` of one of the requests in `pending`.
            reason: What the snippet and the model are told.

        Returns:
            The turn's next outcome, which may be another pause.

        Raises:
            OrchestratorError: No such request is pending. Also as for `call`.
        """
        return await self._resume(id, Decision(False, reason))

    async def answer(self, id: str, text: str) -> Ok[ResultT] | Cancel:
        """Answer a pending question from `HumanTool()`, and resume the turn.

        Args:
            id: The `id` of one of the requests in `pending`.
            text: The answer.

        Returns:
            The turn's next outcome, which may be another pause.

        Raises:
            OrchestratorError: No such question is pending. Also as for `call`.
        """
        return await self._resume(id, Decision(True, text), "question")

    async def continue_turn(self) -> Ok[ResultT] | Cancel:
        """Resume a turn that a crash or a shutdown cut short, in the middle of its snippets.

        No call that had finished is made again. One that had begun is made again only if its tool
        is `idempotent`, and otherwise fails in its snippet.

        Returns:
            The turn's outcome. If the turn waits for a person, that is the same pause again.

        Raises:
            OrchestratorError: The last turn has ended, or was never begun. Also as for `call`.
        """
        return await self._resume()

    async def stop(self) -> None:
        """End the conversation now, with all its sub-agents.

        The running turn and any later one give the cancel `stopped`. With a store, the conversation
        can be resumed as it was at its last step.
        """

        async def stop() -> None:
            # The wait is not shielded, because the caller may be a tool in the very turn that ends.
            self._mailbox.abort()
            await self._mailbox.wait()

        await self._runtime.run(stop)

    @property
    def _runtime(self) -> Runtime:
        return self._run.runtime

    async def _resume(
        self,
        id: str = "",
        decision: Decision | None = None,
        kind: str | None = None,
        for_turn: bool = False,
    ) -> Ok | Cancel:
        if decision and not isinstance(decision.text, str):
            raise ConfigError(f"a reply must be text, not {type(decision.text).__name__}")

        async def resume(listener: Listener) -> Ok | Cancel:
            async with self._one_reply_at_a_time:
                turn = conversation_in(self._mailbox).turn
                request = decision and _find_pending(turn.pending if turn else [], id, kind)
                if not (turn and turn.is_waiting):
                    raise OrchestratorError("there is no turn to continue: none was cut short")
                root, progress = self._run.root_scope(self._total), turn.progress
                root.host_call.turn_id, root.host_call.seconds_used = progress.key, progress.seconds
                if decision:
                    root.host_call.decisions = {id: decision}
                    root.host_call.resumption = Resumption(id, is_denial=not decision.approved)
                earlier = progress.approved_tools
                if request and for_turn:
                    seen = sorted({*earlier.get(request.tool, ()), *request.exposed_by})
                    progress.approved_tools = {**earlier, request.tool: seen}
                root.host_call.approved_tools = progress.approved_tools
                try:
                    return await self._perform(ContinueTurn(progress.task), root, listener)
                finally:
                    if for_turn and id in self._pending_ids():  # the decision was withdrawn
                        progress.approved_tools = earlier
                        turn.record_progress()
                        self._run.checkpointer.save_soon()

        return await self._recording(resume)

    async def _perform(self, task: Any, root: Scope, listener: Listener) -> Ok | Cancel:
        root.host_call.listeners.append(listener)
        call = partial(self._run.delegator.ask, self._mailbox, task, root)
        return await self._run.perform(root, call, ends_run=False)

    async def _recording(self, work: Callable[[Listener], Awaitable[Ok | Cancel]]) -> Ok | Cancel:
        """Make a call that `watch` finds from this moment, before anything has been awaited."""
        self._runtime.check_process()
        self._turns.open.append(turn := RecordedTurn())

        async def recorded() -> Ok | Cancel:
            ending: Ending | None = None
            try:
                ending = outcome = await work(turn.listener)
            except Exception as error:
                ending = error
                raise
            finally:
                self._end(turn, ending)
            return outcome

        async def withdraw() -> None:
            self._end(turn, None)

        try:
            return await self._runtime.run(recorded)
        finally:
            if turn in self._turns.open:  # it was cancelled before it reached the runtime's loop
                await shielded(partial(self._runtime.run, withdraw))

    def _cast(self, task: Any, root: Scope, what: str) -> Cancel | None:
        root.host_call.job.finish()  # nobody waits for it, so an error can only be logged
        # Whoever steers can watch only afterwards, when the first request may have been sent.
        turn = RecordedTurn(always_streams=isinstance(task, Steering))

        def on_end(ending: Ending | None) -> None:
            if isinstance(ending, Exception):
                logger.error("%s failed", what, exc_info=ending)
            self._end(turn, ending)

        refusal = self._run.delegator.cast(self._mailbox, task, root, 0, on_end)
        if refusal is None:
            self._turns.open.append(turn)
            root.host_call.listeners.append(turn.listener)
        return refusal

    def _end(self, turn: RecordedTurn, ending: Ending | None) -> None:
        self._turns.end(turn, ending)
        if (refusal := self._steerer.begin_turn_if_idle(self._begin_steered)) is not None:
            logger.warning("%s keeps a message from steer for later. %s", self.id, refusal.reason)

    def _begin_steered(self, task: Steering) -> Cancel | None:
        what = f"the turn that steer began in {self.id}"
        return self._cast(task, self._scope_for_a_message(False, what), what)

    def _scope_for_a_message(self, untrusted: bool, logged_as: str = "") -> Scope:
        """A message denies what is pending as it is sent, and nothing that comes to be so later.

        If nobody gets its outcome, `logged_as` names it in the warning about a refusal.
        """
        root, known = self._run.root_scope(self._total), self._pending_ids()
        root.exposure.add([THE_TASK] if untrusted else ())

        def check_delivery() -> None:
            if not self._pending_ids() <= known:
                if logged_as:
                    logger.warning("%s was refused. %s", logged_as, _BEFORE_A_PAUSE.message)
                raise CancelCall(_BEFORE_A_PAUSE)

        root.host_call.check_delivery = check_delivery
        return root

    def _pending_ids(self) -> set[str]:
        turn = conversation_in(self._mailbox).turn
        return {request.id for request in turn.pending} if turn else set()

    async def _attached(self, task: Any, inputs: Any, files: Any) -> Any:
        spec, is_script = self._mailbox.agent.spec, isinstance(task, ScriptTask)
        async with self._in_order:
            given = await host_attachments(spec, inputs, files, for_a_script=is_script)
        return with_attachments(task, given)

    async def _ask(
        self, task: Any, inputs: Any = None, files: Any = None, untrusted: bool = False
    ) -> Ok | Cancel:
        async def ask(listener: Listener) -> Ok | Cancel:
            root = self._scope_for_a_message(untrusted)
            return await self._perform(await self._attached(task, inputs, files), root, listener)

        return await self._recording(ask)


def _packed(arguments: Mapping[str, Any] | None) -> bytes:
    if arguments is None:
        return b""
    if not (isinstance(arguments, Mapping) and all(isinstance(name, str) for name in arguments)):
        raise ConfigError("arguments must map names to values, as request.arguments does")
    try:
        return pack(to_plain(dict(arguments), outer_levels=1))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"the arguments cannot be used: {error}") from None


def _find_pending(pending: list[ApprovalRequest], id: str, kind: str | None) -> ApprovalRequest:
    if not (request := next((each for each in pending if each.id == id), None)):
        raise OrchestratorError(
            f"no request with the id {str(id)[:100]!r} is pending: it may have been answered "
            "already. See chat.pending."
        )
    if kind and request.kind != kind:
        use = "answer" if request.kind == "question" else "approve"
        raise OrchestratorError(f"{id} is a call to {request.tool}: use {use}() or deny()")
    return request


def take_paused_run(
    runtime: Runtime, agent: AgentOrContract, id: str, inputs: Any, options: Mapping[str, Any]
) -> Chat:
    paused: PausedRun = runtime.paused_runs[id]
    run, mailbox, usage = paused
    name = class_of(agent.agent if isinstance(agent, BoundContract) else agent).__name__
    if name != mailbox.agent.spec.name:
        raise ConfigError(f"{id} is a conversation with {mailbox.agent.spec.name}, not with {name}")
    # Code that is written for a store passes some of them again, which is harmless.
    first = given_fields(run.options)
    changed = [key for key, value in options.items() if key not in first or first[key] != value]
    if changed or inputs:
        raise ConfigError(
            f"with no store, a paused run keeps the options that it began with: leave out "
            f"{', '.join(changed) or 'inputs'}"
        )
    del runtime.paused_runs[id]
    return Chat(run, mailbox, usage)
