"""Chooses the kind of conversation for a pydantic-ai agent, and for `as_toolset`."""

from dataclasses import dataclass
from typing import Any

from orchestrator._core.conversation.conversation import Conversation
from orchestrator._core.conversation.turn_state import TurnState
from orchestrator._core.tree.checkpoints import TurnProgress
from orchestrator._core.tree.scope import Scope
from orchestrator._limits.tree_limits import TurnCounter
from orchestrator._spec.reading.agent_spec import Target
from orchestrator._spec.reading.pydantic_ai_agents import PydanticAIAgent


def conversation_class(target: Target, is_stored: bool) -> type[Conversation] | None:
    if isinstance(target, ToolsetTarget):
        return ToolsetConversation
    if isinstance(agent := target.spec.agent, type) and issubclass(agent, PydanticAIAgent):
        from orchestrator._interop import agent_conversation as kinds  # it loads pydantic-ai

        return kinds.RestoredPydanticAIConversation if is_stored else kinds.PydanticAIConversation
    return None


@dataclass(frozen=True)
class ToolsetTarget(Target):
    """A root agent that lends its sandbox to one run of a pydantic-ai agent."""


class ToolsetConversation(Conversation):
    """Runs each snippet as a turn, but holds all of them together to the limits of one turn.

    Otherwise a model could get a fresh budget by sending another snippet.
    """

    _turn_counter: TurnCounter | None = None

    async def take_turn(self, task: Any, scope: Scope) -> Any:
        scope.turn_counter = self._turn_counter = self._turn_counter or scope.turn_counter
        return await super().take_turn(task, scope)

    def _state_for(self, progress: TurnProgress) -> TurnState:
        state = super()._state_for(progress)
        if self.turn:
            state.budgets = self.turn.budgets
        return state
