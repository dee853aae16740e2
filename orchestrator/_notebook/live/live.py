"""Gives each run one tree, under the cell that started it."""

import asyncio
import contextvars
import threading
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any
from weakref import WeakValueDictionary

from orchestrator._core.tree.listeners import GLOBAL_LISTENERS, Listener
from orchestrator._notebook.live.progress import ManyRuns, Progress
from orchestrator._notebook.live.tree_view import TreeView
from orchestrator._notebook.widgets.front_end import probe_widgets
from orchestrator._records.events import Ended, Event, Started
from orchestrator._records.outcome import Outcome
from orchestrator._records.trace import Node, lineage

_TREES_IN_A_CELL = 10
"""A cell's further runs share one tree, so that a loop does not fill the notebook."""

keep_trees = contextvars.ContextVar("keep_trees", default=False)
"""Whether a cell magic makes the runs. Their trees are kept for the calls that they show.

A cell that calls no model, tool or agent then has no tree, however long it takes.
"""
_own_cell = contextvars.ContextVar["_Cell"]("cell")
"""The cell that started the current task, which may have ended long ago."""
_INTERRUPTS = (KeyboardInterrupt, asyncio.CancelledError)
_LINE = "Interrupted. The run was stopped."


def show_live_trees(shell: Any) -> None:
    """Show the tree of every run in this shell from now on. A second call changes nothing."""
    if any(getattr(listener.function, "shell", None) is shell for listener in GLOBAL_LISTENERS):
        return
    trees = LiveTrees(shell)
    GLOBAL_LISTENERS[:] = [Listener(trees, output=True)]
    shell.events.register("pre_run_cell", trees.begin_cell)
    shell.events.register("post_run_cell", trees.end_cell)
    shell.display_formatter.formatters["text/html"].for_type(Outcome, trees.html_of)
    shorten_interrupts(shell, trees.run_was_stopped)
    probe_widgets()  # so that the answer is there before the first run needs it


class _Cell:
    """The trees of one execution of a cell."""

    def __init__(self) -> None:
        self.has_ended = threading.Event()
        self.views: list[TreeView] = []
        self.shared_view: TreeView | None = None
        self.latest_run_was_stopped = False

    def view_for(self, root: Node) -> TreeView:
        self.views = [view for view in self.views if view.is_shown or not view.is_final]
        for view in self.views:
            if view.progress.is_continued_by(root):
                return view
        if len(self.views) < _TREES_IN_A_CELL:
            self.views.append(self._new_view(Progress()))
            return self.views[-1]
        self.shared_view = self.shared_view or self._new_view(ManyRuns())
        return self.shared_view

    def end(self) -> None:
        """Send the final trees now, because a program that runs a notebook stops listening."""
        self.has_ended.set()
        for view in filter(None, [*self.views, self.shared_view]):
            view.wait_if_final()

    def _new_view(self, progress: Progress) -> TreeView:
        return TreeView(progress, self.has_ended, of_a_magic=keep_trees.get())


class LiveTrees:
    """Hears every run's events, and passes each to the view of its run."""

    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self._running_cells = [_Cell()]
        """The innermost is last. A magic such as `%%capture` runs one cell inside another."""
        self._latest_cell = self._running_cells[0]
        self._views = WeakValueDictionary[str, TreeView]()
        """By the ids of their roots. A view lasts while its cell or its thread does."""
        self._lock = threading.Lock()

    def __call__(self, event: Event) -> None:
        root = lineage(event.node)[-1]
        if event.node is root and isinstance(event, Started):
            with self._lock:  # runs start on several event loops
                self._views[root.id] = own = self._cell.view_for(root)
                own.record(event)
        elif view := self._views.get(root.id):
            view.record(event)
        if event.node is root and isinstance(event, Ended):
            self._cell.latest_run_was_stopped = root.status == "cancelled"

    @property
    def _cell(self) -> _Cell:
        return _own_cell.get(self._latest_cell)

    def begin_cell(self, _: object) -> None:
        self._running_cells.append(cell := _Cell())
        self._latest_cell = cell
        _own_cell.set(cell)

    def end_cell(self, _: object) -> None:
        if not self._running_cells:
            return
        cell = self._running_cells.pop()
        if self._running_cells:
            self._latest_cell = self._running_cells[-1]
            _own_cell.set(self._latest_cell)
        cell.end()

    def run_was_stopped(self) -> bool:
        return self._cell.latest_run_was_stopped

    def html_of(self, outcome: Outcome) -> str | None:
        """Display an outcome as its tree, unless this cell shows that tree already."""
        view = self._views.get(outcome.trace.id) if outcome.trace else None
        if view and view.is_shown and view in self._cell.views:
            return None
        return outcome._repr_html_()


def shorten_interrupts(shell: Any, run_was_stopped: Callable[[], bool]) -> None:
    """Install the handler. Any other exception is shown as it would have been without it."""
    # IPython has room for one handler, so this one passes on what an earlier one asked for.
    earlier_types, earlier_handler = shell.custom_exceptions, shell.CustomTB

    def show(
        shell: Any,
        kind: type[BaseException],
        error: BaseException,
        frames: TracebackType | None,
        tb_offset: int | None = None,
    ) -> Any:
        if isinstance(error, _INTERRUPTS) and (_passes_through_us(frames) or run_was_stopped()):
            vars(error).setdefault("_render_traceback_", lambda: [_LINE])
        elif isinstance(error, earlier_types):
            return earlier_handler(kind, error, frames, tb_offset=tb_offset)
        return shell.showtraceback((kind, error, frames), running_compiled_code=True)

    shell.set_custom_exc((*earlier_types, *_INTERRUPTS), show)


def _passes_through_us(frames: TracebackType | None) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(frames))
    return any(name.startswith("orchestrator._") for name in modules)
