"""`Chat`: a conversation that the host program holds with an agent."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic

import anyio

from orchestrator._core.mailbox import Mailbox
from orchestrator._core.run import Run, conversation_in
from orchestrator._limits.ledger import Ledger
from orchestrator._records.errors import OutcomeError
from orchestrator._records.outcome import Cancel, Ok, ResultT
from orchestrator._records.usage import NO_USAGE, Usage
from orchestrator._spec.attachments import with_attachments
from orchestrator._spec.budget import Budget
from orchestrator._spec.tasks import Script, host_attachments, script_for, task_for

if TYPE_CHECKING:
    from pydantic_ai.messages import ModelMessage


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
        self._total = Ledger(Budget(), "")
        self._total.charge(earlier_usage)

    def __repr__(self) -> str:
        return f"<Chat {self.id} with {self._mailbox.target.name}>"

    @property
    def id(self) -> str:
        """The conversation's id, by which `Orchestrator.resume` finds it in a store."""
        return self._mailbox.agent.id

    @property
    def messages(self) -> "list[ModelMessage]":
        """A copy of the history so far, as pydantic-ai messages."""
        history = conversation_in(self._mailbox).history
        return history.messages[:] if history else []

    @property
    def usage(self) -> Usage:
        """What all the turns so far have spent, with all their sub-agents."""
        return self._total.usage

    async def call(
        self,
        message: Any,
        *,
        inputs: Mapping[str, Any] | None = None,
        files: Mapping[str, bytes | Path] | None = None,
    ) -> Ok[ResultT] | Cancel:
        """Send a message, and wait for the turn that answers it.

        Args:
            message: Text or plain data, or a list of those and pydantic-ai's media types.
            inputs: Values that become variables of these names, for as long as variables last.
            files: Files or folders that are copied into the agent's working folder.

        Returns:
            The agent's answer, or the reason that there is none.

        Raises:
            OrchestratorError: As for `Orchestrator.execute`.
        """
        return await self._ask(task_for(self._mailbox.target, message), inputs, files)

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
        files: Mapping[str, bytes | Path] | None = None,
    ) -> None:
        """Queue a message, and do not wait for the answer.

        Args:
            message: As for `call`.
            inputs: As for `call`.
            files: As for `call`.

        Raises:
            OutcomeError: A budget refused the message, or the chat has stopped.
            QueueFull: 100 messages are already waiting.
            ConfigError: The message, an input or a file cannot be used.
        """
        task = task_for(self._mailbox.target, message)

        async def cast() -> Cancel | None:
            attached = await self._attached(task, inputs, files)
            root = self._run.root_scope(self._total)
            root.host_call.job.finish()  # nobody waits for it, so an error can only be logged
            return self._run.delegator.cast(self._mailbox, attached, root)

        if (cancel := await self._run.runtime.run(cast)) is not None:
            raise OutcomeError(cancel.reason)

    async def stop(self) -> None:
        """End the conversation now, with all its sub-agents.

        The running turn and any later one give the cancel `stopped`. With a store, the conversation
        can be resumed as it was at its last step.
        """

        async def stop() -> None:
            # The wait is not shielded, because the caller may be a tool in the very turn that ends.
            self._mailbox.abort()
            await self._mailbox.wait()

        await self._run.runtime.run(stop)

    async def _attached(self, task: Any, inputs: Any, files: Any) -> Any:
        spec, is_script = self._mailbox.agent.spec, isinstance(task, Script)
        async with self._in_order:
            given = await host_attachments(spec, inputs, files, for_a_script=is_script)
        return with_attachments(task, given)

    async def _ask(self, task: Any, inputs: Any = None, files: Any = None) -> Ok | Cancel:
        async def ask() -> Ok | Cancel:
            attached = await self._attached(task, inputs, files)
            root = self._run.root_scope(self._total)
            call = partial(self._run.delegator.ask, self._mailbox, attached, root)
            return await self._run.perform(root, call, ends_run=False)

        return await self._run.runtime.run(ask)
