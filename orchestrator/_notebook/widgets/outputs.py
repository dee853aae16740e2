"""One output of a cell, which is a widget while it is live and plain HTML once it is final."""

import threading
from collections import deque
from typing import TYPE_CHECKING, Any

from IPython.display import display

if TYPE_CHECKING:
    from orchestrator._notebook.widgets.widgets import Message, Widget

_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_MAX_RETIRED = 16
_retired: deque["Widget"] = deque()
_retiring = threading.Lock()


class Output:
    """A place under the cell that was running in the context in which it is first shown."""

    def __init__(self) -> None:
        self._handle: Any = None
        self.widget: Widget | None = None

    def show(self, html: str, text: str) -> None:
        """Show HTML, or `text` where there is no HTML. A widget that was shown is retired."""
        self._publish({"text/html": html, "text/plain": text})
        if self.widget:
            _retire(self.widget, html)
            self.widget = None

    def show_widget(self, widget: "Widget", html: str, text: str) -> None:
        """Show a widget. `html` is for readers of a notebook that is saved in the meantime."""
        self.widget = widget
        view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
        self._publish({_WIDGET_VIEW: view, "text/html": html, "text/plain": text})

    def _publish(self, bundle: dict[str, Any]) -> None:
        if self._handle:
            self._handle.update(bundle, raw=True)
        else:
            self._handle = display(bundle, raw=True, display_id=True)


def _retire(widget: "Widget", html: str) -> None:
    """Have a widget show its output's final HTML, wherever it is still displayed.

    A notebook that was saved while the widget was live refers to it, and a page that is reloaded
    from that file gets no updates to its outputs. So the latest few widgets stay open.
    """

    def send_final(_: "Message") -> None:
        widget.send({"type": "final", "html": html})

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
