"""Agents that orchestrate other agents, by writing code that runs in a sandbox."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from orchestrator._definitions.agent import Agent, delegate_to
    from orchestrator._definitions.budget import Budget, RateLimit
    from orchestrator._definitions.config import Config
    from orchestrator._definitions.context import Context
    from orchestrator._definitions.contracts import delegation
    from orchestrator._definitions.errors import (
        BudgetExceeded,
        ConfigError,
        InvalidResult,
        OrchestratorError,
        OutcomeError,
        StoreError,
    )
    from orchestrator._definitions.human import HumanTool
    from orchestrator._definitions.outcome import Cancel, Ok, Outcome
    from orchestrator._definitions.reason import Reason
    from orchestrator._definitions.trace import Node
    from orchestrator._definitions.usage import Usage
    from orchestrator._delegating.prices import register_rates
    from orchestrator._runtime.chat import Chat
    from orchestrator._runtime.orchestrator import Orchestrator, run
    from orchestrator._runtime.submission import Submission
else:
    # Loaded on first use, so that `orchestrator --help` does not wait for pydantic.
    _HOMES = {
        "_definitions.agent": ("Agent", "delegate_to"),
        "_definitions.budget": ("Budget", "RateLimit"),
        "_definitions.config": ("Config",),
        "_definitions.context": ("Context",),
        "_definitions.contracts": ("delegation",),
        "_definitions.errors": (
            "BudgetExceeded",
            "ConfigError",
            "InvalidResult",
            "OrchestratorError",
            "OutcomeError",
            "StoreError",
        ),
        "_definitions.human": ("HumanTool",),
        "_definitions.outcome": ("Cancel", "Ok", "Outcome"),
        "_definitions.reason": ("Reason",),
        "_definitions.trace": ("Node",),
        "_definitions.usage": ("Usage",),
        "_delegating.prices": ("register_rates",),
        "_runtime.chat": ("Chat",),
        "_runtime.orchestrator": ("Orchestrator", "run"),
        "_runtime.submission": ("Submission",),
    }

    def __getattr__(name):
        for module, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"orchestrator.{module}"), name)
        raise AttributeError(f"module 'orchestrator' has no attribute '{name}'")

    def __dir__():
        return __all__


__all__ = [
    "Agent",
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
    "RateLimit",
    "Reason",
    "StoreError",
    "Submission",
    "Usage",
    "delegate_to",
    "delegation",
    "register_rates",
    "run",
]


def load_ipython_extension(shell: object) -> None:
    """Called by `%load_ext orchestrator`."""
    from orchestrator._notebook.magics import load

    load(shell)
