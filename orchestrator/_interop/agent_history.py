"""The messages of a pydantic-ai agent's conversation, from one of its runs to the next."""

from collections.abc import Iterable, Sequence

from pydantic_ai.messages import (
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)

from sandbox.embedding import size_of


class PydanticAIHistory:
    def __init__(self, conversation_id: str) -> None:
        self.conversation_id = conversation_id
        self.messages: list[ModelMessage] = []

    @property
    def unanswered(self) -> dict[int, ToolCallPart]:
        """The last response's calls that have no result, by their positions among its calls."""
        answered = set()
        for message in reversed(self.messages):
            if isinstance(message, ModelResponse):
                calls = enumerate(message.tool_calls)
                return {n: call for n, call in calls if call.tool_call_id not in answered}
            answered |= {getattr(part, "tool_call_id", None) for part in message.parts}
        return {}

    def fail(self, calls: Iterable[ToolCallPart], report: str) -> None:
        """Give each of these calls `report` as its result, since providers require one."""
        parts = [
            ToolReturnPart(call.tool_name, report, call.tool_call_id, outcome="failed")
            for call in calls
        ]
        if parts:
            self.messages.append(ModelRequest(parts, conversation_id=self.conversation_id))


def check_storable(call: ToolCallPart, result: object) -> None:
    """Raise if a result cannot be written as JSON. Once kept, it would fail the tree's save."""
    request = ModelRequest([ToolReturnPart(call.tool_name, result, call.tool_call_id)])
    ModelMessagesTypeAdapter.dump_python([request], mode="json")


def size_of_messages(messages: Sequence[ModelMessage]) -> int:
    """Return the bytes that messages hold, apart from tasks, which are counted as they come."""
    return sum(
        size_of(getattr(part, "content", None) or getattr(part, "args", None))
        for message in messages
        for part in message.parts
        if not isinstance(part, UserPromptPart)
    )
