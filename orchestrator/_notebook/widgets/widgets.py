"""A widget whose messages reach Python even while a cell blocks the kernel."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from anywidget import AnyWidget
from comm import create_comm
from ipywidgets import __protocol_version__  # type: ignore[import-untyped]
from traitlets import Unicode

from orchestrator._display.html import style
from orchestrator._notebook.widgets import ipykernel_internals

Message = dict[str, Any]


class Widget(AnyWidget):
    """Runs one of the scripts in `static` in the front end, and exchanges messages with it.

    Args:
        script: The script's name, without `.js`.
        receive: Is given each message from the script. It runs on the thread that reads all the
            kernel's requests, so it must return at once.
    """

    _esm = Unicode().tag(sync=True)
    _css = Unicode().tag(sync=True)
    own_id = Unicode().tag(sync=True)
    """The widget's `model_id`, by which its script finds its output in the notebook."""
    comm: Any

    def __init__(self, script: str, receive: Callable[[Message], None]) -> None:
        source = _read("common.js") + _read(f"{script}.js")
        self.receive = receive
        super().__init__(_esm=source, _css=style() + _read("widgets.css"))

    def open(self) -> None:
        """Listen before the front end hears of the widget, since it may refuse it at once."""
        if self.comm is None:
            comm = create_comm(target_name="jupyter.widget", primary=False)
            self.own_id = comm.comm_id
            ipykernel_internals.watch_arrivals(comm, self._read_on_arrival)
            comm.open(
                {"state": self.get_state(), "buffer_paths": []}, {"version": __protocol_version__}
            )
            self.comm = comm

    def _read_on_arrival(self, data: Any) -> None:
        """Take a message from the kernel's router, and not from the widget's own handlers.

        The handlers run in the shell that runs cells, so a blocked cell would hear nothing until
        it ended. A subshell does not help: JupyterLab uses none by default, and ipykernel routes
        a comm's messages to the shell that last wrote to it, whatever the front end asked for.
        """
        if not data:
            self.receive({"type": "closed"})  # the front end has closed the widget
        elif isinstance(data, dict) and isinstance(content := data.get("content"), dict):
            self.receive(content)


@functools.cache
def _read(name: str) -> str:
    return (Path(__file__).parent.with_name("static") / name).read_text(encoding="utf-8")
