"""Finds out what the program that shows the running cell can do, and displays outputs in it."""

import functools
import sys
import threading
import time
import warnings
from collections import deque
from typing import TYPE_CHECKING, Any

from orchestrator._notebook.widgets import ipykernel_internals
from orchestrator._notebook.widgets.executions import executions_of
from sandbox.embedding import extra_problem

if TYPE_CHECKING:
    from orchestrator._notebook.widgets.widgets import Message, Widget

_SECONDS_TO_ANSWER = 10
_probes: dict[str, "WidgetProbe"] = {}
"""The latest probe of each front end, by the id of its session."""
_probing = threading.Lock()
_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_MAX_RETIRED = 16
_retired: deque["Widget"] = deque()
_retiring = threading.Lock()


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


@functools.cache
def _warn_once(problem: str) -> None:
    warnings.warn(f"{problem} Until then, cells show plain HTML.", stacklevel=1)


def probe_widgets() -> WidgetProbe | None:
    """Ask whether the running cell's front end has widgets. `None` means that it cannot have.

    The first call imports anywidget, which is too slow for an event loop.
    """
    kernel = running_kernel()
    if kernel and (problem := extra_problem("notebook", "Showing widgets")):
        _warn_once(problem)
        return None
    request = kernel.get_parent("shell") if kernel and ipykernel_internals.is_supported() else {}
    # A console sends no cell id, and a program that runs a notebook unattended takes no input.
    is_a_cell = (request.get("metadata") or {}).get("cellId")
    if not (is_a_cell and request.get("content", {}).get("allow_stdin")):
        return None
    session = request["header"]["session"]
    with _probing:
        executions_of(kernel)  # a cell can be run again before it comes to show a form
        # A page that is still loading refuses widgets too, so a refusal is not remembered.
        if session not in _probes or _probes[session].was_refused:
            try:
                _probes[session] = WidgetProbe()
            except ImportError:
                return None
        return _probes[session]


class OutputArea:
    """A place under the cell that was running in the context in which it is first shown.

    It can hold a widget while it is live, and plain HTML once it is final.
    """

    def __init__(self) -> None:
        self._handle: Any = None
        self.widget: Widget | None = None

    def show(self, html: str, text: str) -> None:
        """Show HTML, or `text` where there is no HTML. A widget that was shown is retired."""
        bundle = {"text/html": html, "text/plain": text}
        if self.widget:
            self.widget.send({"type": "ending"})  # so that a view can pass on the focus
        self._publish(bundle)
        if self.widget:
            _retire(self.widget, bundle)
            self.widget = None

    def show_widget(self, widget: "Widget", html: str, text: str) -> None:
        """Show a widget. `html` is for readers of a notebook that is saved in the meantime."""
        self.widget = widget
        view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
        self._publish({_WIDGET_VIEW: view, "text/html": html, "text/plain": text})

    def _publish(self, bundle: dict[str, Any]) -> None:
        from IPython.display import display  # a program can ask a question with no IPython

        if self._handle:
            self._handle.update(bundle, raw=True)
        else:
            self._handle = display(bundle, raw=True, display_id=True)


def _retire(widget: "Widget", bundle: dict[str, str]) -> None:
    """Replace a widget with its output's final HTML, wherever it is still displayed.

    A notebook that was saved while the widget was live refers to it, and a page that is reloaded
    from that file gets no updates to its outputs. So the latest few widgets stay open.
    """

    def send_final(message: "Message") -> None:
        if message.get("type") == "hello":
            widget.send({"type": "final", "bundle": bundle})

    widget.receive = send_final
    # Only a view that is still displayed answers this, so the HTML is seldom sent twice.
    widget.send({"type": "retired"})
    with _retiring:
        _retired.append(widget)
        if len(_retired) > _MAX_RETIRED:
            oldest = _retired.popleft()
            oldest.receive = lambda _: None
            oldest.layout.close()
            oldest.close()
