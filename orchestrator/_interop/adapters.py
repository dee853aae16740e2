"""Chooses the kind of conversation for an agent that pydantic-ai has a part in."""

from orchestrator._core.conversation.conversation import Conversation
from orchestrator._interop.toolset_conversation import ToolsetConversation, ToolsetTarget
from orchestrator._spec.reading.agent_spec import Target
from orchestrator._spec.reading.pydantic_ai_agents import PydanticAIAgent


def conversation_class(target: Target, is_stored: bool) -> type[Conversation] | None:
    if isinstance(target, ToolsetTarget):
        return ToolsetConversation
    if isinstance(agent := target.spec.agent, type) and issubclass(agent, PydanticAIAgent):
        from orchestrator._interop import agent_conversation as kinds  # it loads pydantic-ai

        return kinds.RestoredPydanticAIConversation if is_stored else kinds.PydanticAIConversation
    return None
