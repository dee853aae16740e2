"""A widget whose messages reach Python even while a cell blocks the kernel."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from anywidget import AnyWidget
from traitlets import Unicode

Message = dict[str, Any]
CLOSED = "closed"
"""The type of the message that stands for the front end's closing of a widget."""


class Widget(AnyWidget):
    """Runs one of the scripts in `static` in the front end, and exchanges messages with it.

    Args:
        script: The script's name, without `.js`.
        receive: Is given each message from the script. It runs on the thread that reads all the
            kernel's requests, so it must return at once.
    """

    _esm = Unicode().tag(sync=True)
    _css = Unicode().tag(sync=True)

    def __init__(self, script: str, receive: Callable[[Message], None]) -> None:
        source = _read("common.js") + _read(f"{script}.js")
        super().__init__(_esm=source, _css=_read("widgets.css"))
        self.receive = receive
        self._read_messages_on_arrival()

    def _read_messages_on_arrival(self) -> None:
        """Take each message from the kernel's router, and not from the widget's own handlers.

        The handlers run in the shell that runs cells, so a blocked cell would hear nothing until
        it ended. A subshell does not help: JupyterLab uses none by default, and ipykernel routes
        a comm's messages to the shell that last wrote to it, whatever the front end asked for.
        To do so, it shows each message to the method that is wrapped here. On a kernel that lacks
        the method, no widget is ever heard, so `front_end.py` reports that there are no widgets.
        """
        route = getattr(self.comm, "_reply_subshell_for", None)
        if route is None:
            return

        def read_and_route(data: Any, default: str | None) -> Any:
            if not data:
                self.receive({"type": CLOSED})
            elif isinstance(data, dict) and isinstance(content := data.get("content"), dict):
                self.receive(content)
            return route(data, default)

        self.comm._reply_subshell_for = read_and_route


@functools.cache
def _read(name: str) -> str:
    return (Path(__file__).parent.with_name("static") / name).read_text(encoding="utf-8")
