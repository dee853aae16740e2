"""Gets the messages from `Chat.steer` to a model, in the running turn or in one of their own."""

from collections.abc import Callable
from typing import TypeAlias

from orchestrator._core.delegation.mailbox import Mailbox
from orchestrator._core.run import conversation_in
from orchestrator._core.tree.cancellation import STOPPED
from orchestrator._core.tree.checkpoints import Checkpointer
from orchestrator._core.tree.exposure import THE_TASK
from orchestrator._records.bounds import MAX_QUEUED
from orchestrator._records.errors import ConfigError, OutcomeError, QueueFull
from orchestrator._records.outcome import Cancel
from orchestrator._spec.reading.tasks import Steering, task_preview

BeginTurn: TypeAlias = Callable[[Steering], Cancel | None]
"""Queues a turn that nobody waits for, or gives the reason that it was refused."""


class Steerer:
    """Adds to the messages that a conversation gives its model before each request."""

    def __init__(self, mailbox: Mailbox, checkpointer: Checkpointer) -> None:
        self._mailbox = mailbox
        self._conversation = conversation_in(mailbox)
        self._checkpointer = checkpointer
        self._has_new_messages = bool(self._conversation.steering)

    async def add(self, text: str, untrusted: bool, begin: BeginTurn) -> None:
        conversation = self._conversation
        if not (isinstance(text, str) and text.strip()):
            raise ConfigError("steer takes text, which must not be blank")
        if not conversation.spec.uses_model:
            raise ConfigError(f"{conversation.spec.name} has a `handle`, and no model to steer")
        if self._mailbox.stopped:
            raise OutcomeError(STOPPED)
        if len(conversation.steering) >= MAX_QUEUED:
            raise QueueFull(f"{MAX_QUEUED} messages from steer are already waiting")
        conversation.exposure.add([THE_TASK] if untrusted else ())
        conversation.steering.append(text)
        self._has_new_messages = True
        if (refusal := self.begin_turn_if_idle(begin)) is not None:
            conversation.steering.pop()
            raise OutcomeError(refusal.reason)
        self._checkpointer.record_conversation(conversation)
        await self._checkpointer.save()

    def begin_turn_if_idle(self, begin: BeginTurn) -> Cancel | None:
        """Begin a turn for the messages that no other turn will take. It is tried once."""
        conversation, mailbox = self._conversation, self._mailbox
        if not (self._has_new_messages and conversation.steering) or mailbox.stopped:
            return None
        if mailbox.busy or (conversation.turn and conversation.turn.can_resume):
            return None
        self._has_new_messages = False
        return begin(Steering(task_preview("\n".join(conversation.steering))))
