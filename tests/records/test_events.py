from orchestrator import Orchestrator
from orchestrator.events import SnippetEnded
from orchestrator.testing import code
from tests.agents import agent


def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b


async def test_events_are_typed_and_nested_and_a_bad_listener_does_no_harm(caplog):
    events = []

    def listen(event):
        events.append(event)
        if isinstance(event, SnippetEnded):
            raise ValueError("a bug in the listener")

    async with Orchestrator(on_event=listen) as orc:
        outcome = await orc.execute(agent("Lead", code("finish(add(1))"), tools=[add]), "go")
    assert outcome.value == 2 and "a bug in the listener" in caplog.text
    assert [type(event).__name__ for event in events] == [
        *("AgentStarted", "ModelStarted", "ModelEnded", "SnippetStarted"),
        *("ToolStarted", "ToolEnded", "SnippetEnded", "AgentEnded"),
    ]
    assert repr(events[5]) == "ToolEnded(add, ok, '2')"
