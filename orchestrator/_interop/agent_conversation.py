"""A conversation whose turns are runs of a `pydantic_ai.Agent`. This loads pydantic-ai."""

from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from pydantic_ai.messages import ModelMessage, UserPromptPart

from orchestrator._core.conversation.conversation import Conversation
from orchestrator._core.conversation.recovery import RestoredConversation
from orchestrator._core.conversation.turn_state import TurnState
from orchestrator._core.delegation.delegator import Delegator
from orchestrator._core.tree.checkpoints import Checkpoint
from orchestrator._core.tree.scope import Scope
from orchestrator._interop.agent_history import PydanticAIHistory
from orchestrator._interop.agent_turn import PydanticAITurn
from orchestrator._model.history.history import History
from sandbox.embedding import split_images


class PydanticAIConversation(Conversation):
    """Leaves the loop to pydantic-ai, and keeps the messages as that wrote them.

    Its `history` stays `None`, because a `History` takes calls to be answered in order, and
    pydantic-ai answers a call that waits for approval after the others.
    """

    @cached_property
    def _own_history(self) -> PydanticAIHistory:
        return PydanticAIHistory(self.id)

    @property
    def messages(self) -> list[ModelMessage]:
        return self._own_history.messages[:]

    def checkpoint(self) -> Checkpoint:
        return replace(super().checkpoint(), messages=self.messages)

    async def _turn_for_model(self, task: Any, turn: TurnState, _: Delegator, scope: Scope) -> Any:
        return PydanticAITurn(
            spec=self.spec,
            models=self._services.models,
            hook=self._services.hook,
            prompt=None if turn.progress.by_model else await self._prompt_for(task, scope),
            history=self._own_history,
            scope=scope,
            state=turn,
            save=partial(self._save, turn),
        )

    async def _prompt_for(self, task: Any, scope: Scope) -> Any:
        """Write a task out as it is written for our own agents."""
        task, images = split_images(task)
        written = History(self.id)
        written.add_task(await self._counted_text(task), images if self.spec.config.vision else ())
        [part] = written.messages[0].parts
        assert isinstance(part, UserPromptPart)
        return part.content


class RestoredPydanticAIConversation(PydanticAIConversation, RestoredConversation):
    """A pydantic-ai agent's conversation that may have begun in another process."""

    async def _restore(self, checkpoint: Checkpoint, scope: Scope) -> None:
        self._own_history.messages = checkpoint.messages[:]
        await super()._restore(replace(checkpoint, messages=[]), scope)
