"""Agents that orchestrate other agents, by writing code that runs in a sandbox."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from orchestrator._api.blocking_run import run
    from orchestrator._api.chat import Chat
    from orchestrator._api.orchestrator import Orchestrator
    from orchestrator._api.stream import Stream
    from orchestrator._api.submission import Submission
    from orchestrator._limits.prices import register_rates
    from orchestrator._records.approvals import ApprovalRequest
    from orchestrator._records.errors import (
        BudgetExceeded,
        ConfigError,
        InvalidResult,
        OrchestratorError,
        OutcomeError,
        QueueFull,
        StoreError,
    )
    from orchestrator._records.outcome import Cancel, Ok, Outcome
    from orchestrator._records.reason import Reason
    from orchestrator._records.trace import Node, Usage
    from orchestrator._spec.context import Context
    from orchestrator._spec.declarations.agent import Agent, delegate_to
    from orchestrator._spec.declarations.budget import Budget, RateLimit
    from orchestrator._spec.declarations.config import Config
    from orchestrator._spec.declarations.contracts import delegation
    from orchestrator._spec.declarations.human import HumanTool
    from orchestrator._spec.declarations.marks import idempotent, needs_approval, sequential, tool
    from orchestrator._spec.declarations.options import RunOptions
    from orchestrator._spec.declarations.tools import ToolCall
else:
    # Each is imported on first use, so that `orchestrator --help` does not wait for pydantic.
    _MODULES = {
        "_api.blocking_run": ("run",),
        "_api.chat": ("Chat",),
        "_api.orchestrator": ("Orchestrator",),
        "_api.stream": ("Stream",),
        "_api.submission": ("Submission",),
        "_limits.prices": ("register_rates",),
        "_records.approvals": ("ApprovalRequest",),
        "_records.errors": (
            "BudgetExceeded",
            "ConfigError",
            "InvalidResult",
            "OrchestratorError",
            "OutcomeError",
            "QueueFull",
            "StoreError",
        ),
        "_records.outcome": ("Cancel", "Ok", "Outcome"),
        "_records.reason": ("Reason",),
        "_records.trace": ("Node", "Usage"),
        "_spec.declarations.agent": ("Agent", "delegate_to"),
        "_spec.declarations.budget": ("Budget", "RateLimit"),
        "_spec.declarations.config": ("Config",),
        "_spec.context": ("Context",),
        "_spec.declarations.contracts": ("delegation",),
        "_spec.declarations.human": ("HumanTool",),
        "_spec.declarations.marks": ("idempotent", "needs_approval", "sequential", "tool"),
        "_spec.declarations.options": ("RunOptions",),
        "_spec.declarations.tools": ("ToolCall",),
    }

    def __getattr__(name):
        for module, names in _MODULES.items():
            if name in names:
                return getattr(importlib.import_module(f"orchestrator.{module}"), name)
        raise AttributeError(f"module 'orchestrator' has no attribute '{name}'")

    def __dir__():
        return __all__


__all__ = [
    "Agent",
    "ApprovalRequest",
    "Budget",
    "BudgetExceeded",
    "Cancel",
    "Chat",
    "Config",
    "ConfigError",
    "Context",
    "HumanTool",
    "InvalidResult",
    "Node",
    "Ok",
    "Orchestrator",
    "OrchestratorError",
    "Outcome",
    "OutcomeError",
    "QueueFull",
    "RateLimit",
    "Reason",
    "RunOptions",
    "StoreError",
    "Stream",
    "Submission",
    "ToolCall",
    "Usage",
    "delegate_to",
    "delegation",
    "idempotent",
    "needs_approval",
    "register_rates",
    "run",
    "sequential",
    "tool",
]


def load_ipython_extension(shell: object) -> None:
    """Add the cell magics to an IPython `shell`. `%load_ext orchestrator` calls this."""
    from orchestrator._notebook.magics.magics import load

    load(shell)
