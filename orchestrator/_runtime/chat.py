from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from orchestrator._definitions.budget import Budget
from orchestrator._definitions.errors import OutcomeError
from orchestrator._definitions.outcome import Cancel, Outcome
from orchestrator._definitions.usage import NOTHING, Usage
from orchestrator._delegating.frame import Frame
from orchestrator._delegating.ledger import Ledger
from orchestrator._delegating.resident import Resident
from orchestrator._runtime.conversation import Conversation
from orchestrator._runtime.engine import Engine
from orchestrator._runtime.launch import Launch, script_for, task_for

if TYPE_CHECKING:
    from pydantic_ai.messages import ModelMessage


class Chat:
    """A conversation with an agent, from `start` or `resume`. It takes its turns in order."""

    def __init__(
        self, engine: Engine, launch: Launch, resident: Resident, earlier: Usage = NOTHING
    ) -> None:
        self._engine = engine
        self._launch = launch
        self._resident = resident
        self._total = Ledger(Budget(), "")
        self._total.charge(earlier)

    def __repr__(self) -> str:
        return f"<Chat {self.id} with {self._resident.target.name}>"

    @property
    def id(self) -> str:
        return self._resident.callee.id

    @property
    def messages(self) -> "list[ModelMessage]":
        """The history so far, as pydantic-ai messages."""
        history = conversation_of(self).history
        return history.messages[:] if history else []

    @property
    def usage(self) -> Usage:
        """The total over all turns, with all descendants."""
        return self._total.usage

    async def call(self, message: Any) -> Outcome:
        """Send a message and wait for the answer."""
        return await self._ask(task_for(self._resident.target, message))

    async def eval(self, code: str, *, inputs: Mapping[str, Any] | None = None) -> Outcome:
        """Run a script as a turn of this conversation. The model does not see it."""
        return await self._ask(script_for(code, inputs))

    async def cast(self, message: Any) -> None:
        """Queue a message without waiting. Raises `OutcomeError` if it is refused."""
        task = task_for(self._resident.target, message)

        async def cast() -> Cancel | None:
            root = self._root()
            root.run.job.finish()  # nobody waits, so an error can only be logged
            return self._launch.caller.cast(self._resident, task, root)

        if (cancel := await self._engine.on_its_loop(cast)) is not None:
            raise OutcomeError(cancel.reason)

    async def stop(self) -> None:
        """End the conversation now, with all its sub-agents. A running turn gives `stopped`.

        With a store, it can be resumed as it was at its last step.
        """

        async def stop() -> None:
            # The wait is not shielded, because the caller may be a tool in the very turn that ends.
            self._resident.abort()
            await self._resident.wait()
            if self._engine.store:  # so that other processes find its place in a rate limit free
                await self._engine.store.database.settle()

        await self._engine.on_its_loop(stop)

    async def _ask(self, task: Any) -> Outcome:
        async def ask() -> Outcome:
            root = self._root()
            return await self._engine.run(
                root, lambda: self._launch.caller.ask(self._resident, task, root), release=False
            )

        return await self._engine.on_its_loop(ask)

    def _root(self) -> Frame:
        return self._launch.root(self._total)


def conversation_of(chat: Chat) -> Conversation:
    conversation = chat._resident.callee
    assert isinstance(conversation, Conversation)
    return conversation


async def copy_variables(chat: Chat, into: Mapping[str, Any], out: str = "") -> Any:
    """Set some variables, and give the value of the one named `out`."""
    assert not out or out.isidentifier()
    return (await chat._ask(replace(script_for(out, into), guarded=False))).unwrap()
