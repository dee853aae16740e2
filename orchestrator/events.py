"""The events that `Orchestrator(on_event=...)` gets. Each holds the trace node it is about."""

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
