"""Handlers for `HumanTool`. Each withdraws its question when the wait is cancelled."""

from orchestrator._asking.notebook import ask_in_notebook
from orchestrator._asking.terminal import ask_in_terminal

__all__ = ["ask_in_notebook", "ask_in_terminal"]
