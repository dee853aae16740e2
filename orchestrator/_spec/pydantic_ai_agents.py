"""Lets a `pydantic_ai.Agent` stand in an agent's `agents`."""

from typing import Any


def as_agent(entry: Any) -> Any:
    """Return the agent that stands for a pydantic-ai agent. Anything else is returned as it is."""
    return entry
