"""Handlers for `HumanTool`. Each withdraws its question when the wait is cancelled."""

from orchestrator._cli.questions import ask_in_terminal
from orchestrator._notebook.widgets.forms import ask_in_notebook

__all__ = ["ask_in_notebook", "ask_in_terminal"]
