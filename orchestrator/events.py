"""What `Orchestrator(on_event=...)` is told. Each event holds the trace node that it is about."""

from orchestrator._records.events import (
    AgentEnded,
    AgentStarted,
    Ended,
    Event,
    ModelEnded,
    ModelStarted,
    SnippetEnded,
    SnippetStarted,
    Started,
    ToolEnded,
    ToolStarted,
)

__all__ = [
    "AgentEnded",
    "AgentStarted",
    "Ended",
    "Event",
    "ModelEnded",
    "ModelStarted",
    "SnippetEnded",
    "SnippetStarted",
    "Started",
    "ToolEnded",
    "ToolStarted",
]
