"""Finds out what the program that shows the running cell can do."""

import sys
import threading
import time
from typing import TYPE_CHECKING, Any

from orchestrator._notebook.widgets import ipykernel_internals

if TYPE_CHECKING:
    from orchestrator._notebook.widgets.widgets import Message

_SECONDS_TO_ANSWER = 10
_probes: dict[str, "WidgetProbe"] = {}
"""The latest probe of each front end, by the id of its session."""
_probing = threading.Lock()


def running_kernel() -> Any:
    """Return this process's Jupyter kernel, or `None` if it is not one."""
    kernels = sys.modules.get("ipykernel.kernelbase")
    return kernels.Kernel.instance() if kernels and kernels.Kernel.initialized() else None


class WidgetProbe:
    """A widget that is never displayed, and whose script says that it has been loaded.

    The kernel's packages say nothing about the front end, which may be in another environment.
    """

    def __init__(self) -> None:
        from orchestrator._notebook.widgets.widgets import Widget

        self.works = False
        self.was_refused = False
        self._deadline = time.monotonic() + _SECONDS_TO_ANSWER
        self._widget = Widget("probe", self._receive)

    @property
    def may_yet_answer(self) -> bool:
        return not (self.works or self.was_refused) and time.monotonic() < self._deadline

    def _receive(self, message: "Message") -> None:
        self.works = message.get("type") == "loaded"
        self.was_refused = not self.works


def probe_widgets() -> WidgetProbe | None:
    """Ask whether the running cell's front end has widgets. `None` means that it cannot have.

    The first call imports anywidget, which is too slow for an event loop.
    """
    kernel = running_kernel()
    request = kernel.get_parent("shell") if kernel and ipykernel_internals.is_supported() else {}
    # A console sends no cell id, and a program that runs a notebook unattended takes no input.
    is_a_cell = (request.get("metadata") or {}).get("cellId")
    if not (is_a_cell and request.get("content", {}).get("allow_stdin")):
        return None
    session = request["header"]["session"]
    with _probing:
        # A page that is still loading refuses widgets too, so a refusal is not remembered.
        if session not in _probes or _probes[session].was_refused:
            try:
                _probes[session] = WidgetProbe()
            except ImportError:
                return None
        return _probes[session]
