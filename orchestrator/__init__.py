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
        ConversationBusy,
        InvalidResult,
        OrchestratorError,
        OutcomeError,
        QueueFull,
        StoreError,
    )
    from orchestrator._records.outcome import Cancel, Ok, Outcome
    from orchestrator._records.reason import Reason
    from orchestrator._records.summary import ConversationSummary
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
    from sandbox import Changes, Mount
else:
    # Each is imported on first use, so that `orchestrator --help` does not wait for pydantic.
    _MODULES = {
        "orchestrator._api.blocking_run": ("run",),
        "orchestrator._api.chat": ("Chat",),
        "orchestrator._api.orchestrator": ("Orchestrator",),
        "orchestrator._api.stream": ("Stream",),
        "orchestrator._api.submission": ("Submission",),
        "orchestrator._limits.prices": ("register_rates",),
        "orchestrator._records.approvals": ("ApprovalRequest",),
        "orchestrator._records.errors": (
            "BudgetExceeded",
            "ConfigError",
            "ConversationBusy",
            "InvalidResult",
            "OrchestratorError",
            "OutcomeError",
            "QueueFull",
            "StoreError",
        ),
        "orchestrator._records.outcome": ("Cancel", "Ok", "Outcome"),
        "orchestrator._records.reason": ("Reason",),
        "orchestrator._records.summary": ("ConversationSummary",),
        "orchestrator._records.trace": ("Node", "Usage"),
        "orchestrator._spec.declarations.agent": ("Agent", "delegate_to"),
        "orchestrator._spec.declarations.budget": ("Budget", "RateLimit"),
        "orchestrator._spec.declarations.config": ("Config",),
        "orchestrator._spec.context": ("Context",),
        "orchestrator._spec.declarations.contracts": ("delegation",),
        "orchestrator._spec.declarations.human": ("HumanTool",),
        "orchestrator._spec.declarations.marks": (
            "idempotent",
            "needs_approval",
            "sequential",
            "tool",
        ),
        "orchestrator._spec.declarations.options": ("RunOptions",),
        "orchestrator._spec.declarations.tools": ("ToolCall",),
        "sandbox": ("Changes", "Mount"),
    }

    def __getattr__(name):
        for module, names in _MODULES.items():
            if name in names:
                return getattr(importlib.import_module(module), name)
        raise AttributeError(f"module 'orchestrator' has no attribute '{name}'")

    def __dir__():
        return __all__


__all__ = [
    "Agent",
    "ApprovalRequest",
    "Budget",
    "BudgetExceeded",
    "Cancel",
    "Changes",
    "Chat",
    "Config",
    "ConfigError",
    "Context",
    "ConversationBusy",
    "ConversationSummary",
    "HumanTool",
    "InvalidResult",
    "Mount",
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
