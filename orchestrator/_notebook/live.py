"""Shows each run's trace, while the run goes on, under the cell that started it."""

import contextvars
import threading
from typing import Any

from IPython.display import display

from orchestrator._core.listeners import GLOBAL_LISTENERS, Listener
from orchestrator._display.html import fragment
from orchestrator._records.events import Event, Started
from orchestrator._records.trace import Node

_REDRAW = 0.25

keep_trees = contextvars.ContextVar("keep_trees", default=False)
"""Whether a tree stays on screen after its run has ended.

A magic sets this, because it returns a plain value, and not an outcome that shows the tree itself.
"""


def show_live_trees(shell: Any) -> None:
    GLOBAL_LISTENERS[:] = [Listener(LiveTrees())]


class LiveTrees:
    def __init__(self) -> None:
        self._views: dict[Node, _View] = {}

    def __call__(self, event: Event) -> None:
        root = event.node
        while root.parent:
            root = root.parent
        if event.node is root and isinstance(event, Started):
            self._views[root] = _View(root)
        elif event.node is root and root in self._views:
            self._views.pop(root).finish()
        elif root in self._views and event.node.kind != "snippet":
            self._views[root].begin()


class _View:
    """The live display of one run. It never appears for a quick script that calls nothing."""

    def __init__(self, root: Node) -> None:
        self._root = root
        self._handle: Any = None
        self._lock = threading.Lock()
        self._over = threading.Event()
        # The thread runs in a copy of this context, which tells IPython which cell gets the output.
        in_cell = contextvars.copy_context().run
        threading.Thread(target=in_cell, args=[self._redraw], daemon=True).start()

    def begin(self) -> None:
        if not self._handle:
            self._show_progress()

    def finish(self) -> None:
        self._over.set()
        with self._lock:
            if self._handle:
                self._show(fragment(self._root) if keep_trees.get() else "")

    def _redraw(self) -> None:
        while not self._over.wait(_REDRAW):
            self._show_progress()

    def _show_progress(self) -> None:
        with self._lock:
            if not self._over.is_set():
                self._show(fragment(self._root, live=True))

    def _show(self, html: str) -> None:
        bundle = {"text/html": html, "text/plain": html and repr(self._root)}
        if self._handle:
            self._handle.update(bundle, raw=True)
        else:
            self._handle = display(bundle, raw=True, display_id=True)
