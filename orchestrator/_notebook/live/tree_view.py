"""Draws one tree under a cell, on a thread of its own so that no event loop waits for it."""

import contextvars
import logging
import threading
import time
from collections import deque
from dataclasses import replace
from html import escape
from typing import Any

from orchestrator._display import contents, text
from orchestrator._display.html import fragment
from orchestrator._display.text import printable
from orchestrator._notebook.live.progress import Progress
from orchestrator._notebook.live.rows import Rows, header
from orchestrator._notebook.widgets.forms import waiting_for_answers
from orchestrator._notebook.widgets.front_end import (
    OutputArea,
    WidgetProbe,
    probe_widgets,
    running_kernel,
)
from orchestrator._records.events import Event, Started
from orchestrator._records.trace import Node, agent_of, lineage

_REDRAW = 0.25
_REST_FOR_EACH_SECOND_OF_DRAWING = 10
"""Drawing competes with event loops for the interpreter, so a costly tree is drawn less often."""

logger = logging.getLogger("orchestrator")


class TreeView:
    """One tree's output. It is live while work runs, and then becomes plain HTML.

    Args:
        progress: The state to draw. It gets its roots through `record`.
        cell_has_ended: Is set once the cell that started the run has ended.
        of_a_magic: Whether a cell magic made the run, and so shows its output and its answer. A run
            that calls no model, tool or agent then has no tree. Otherwise, a quick script has none.
    """

    def __init__(
        self, progress: Progress, cell_has_ended: threading.Event, *, of_a_magic: bool
    ) -> None:
        self.progress = progress
        self.is_shown = False
        self._cell_has_ended = cell_has_ended
        self._of_a_magic = of_a_magic
        # A copy of this context tells IPython, on any thread, which cell gets the output.
        self._context = contextvars.copy_context()
        self._output = OutputArea()
        self._rows = Rows(progress)
        self._sent: dict[str, str] = {}
        self._commands: deque[dict[str, Any]] = deque()
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._idle = threading.Event()
        self._idle.set()
        self._starts = 0
        self._rest = _REDRAW

    def record(self, event: Event) -> None:
        """Take note of an event. This runs on the event loop, so it draws nothing."""
        node = event.node
        with self._lock:
            self.progress.record(event)
            self._starts += isinstance(event, Started)
            if not self.is_shown and self._deserves_a_tree(node):
                self._take_a_place()
            if self._idle.is_set():
                self._idle.clear()
                in_cell = self._context.copy().run
                name = "orchestrator-tree"
                threading.Thread(target=in_cell, args=[self._draw], name=name, daemon=True).start()
        # A tree that may grow waits for its next redraw, or a loop of runs would draw it each time.
        if self.is_final and not self.progress.may_grow:
            self._wake.set()

    def wait_if_final(self) -> None:
        """Unless work is running, wait until the final tree has been sent."""
        self._wake.set()
        while self.is_final and not self._idle.wait(_REDRAW):
            pass

    @property
    def is_final(self) -> bool:
        """Whether all the work has ended, and no more is expected."""
        may_grow = self.progress.may_grow and not self._cell_has_ended.is_set()
        return not (self.progress.unfinished or may_grow)

    def _deserves_a_tree(self, node: Node) -> bool:
        if node.parent:
            return node.kind != "snippet"
        is_a_script = any(child.kind == "snippet" for child in node.children[:1])
        return node.ended is not None and not is_a_script and not self._of_a_magic

    def _take_a_place(self) -> None:
        """Make the output now, so that it comes before whatever the cell shows next."""
        self.is_shown = True
        if running_kernel():
            self._context.copy().run(self._output.show, "", "")

    def _draw(self) -> None:
        probe = None
        try:
            while True:
                self._wake.wait(self._rest)
                self._wake.clear()
                began = time.thread_time()
                with self._lock:
                    is_final, starts = self.is_final, self._starts
                    if not (is_final or self.is_shown or self._of_a_magic):
                        self._take_a_place()
                if self.is_shown and is_final:
                    self._draw_final()
                elif self.is_shown and running_kernel():  # a terminal cannot redraw an output
                    probe = probe or probe_widgets()
                    self._draw_live(probe)
                cost = time.thread_time() - began
                self._rest = max(_REDRAW, _REST_FOR_EACH_SECOND_OF_DRAWING * cost)
                with self._lock:
                    if is_final and starts == self._starts:
                        self._idle.set()
                        return
        except Exception:
            logger.exception("the run's tree could not be drawn; the run goes on")
            self._idle.set()

    def _draw_final(self) -> None:
        root = self.progress.tree()
        self._obey_commands()
        if self._rows.being_read():
            self._rows.describe(root)  # the latest clicks may have opened more
        shown = _without_the_cells_output(root) if self._of_a_magic else root
        html = fragment(shown, opened=self._rows.being_read())
        self._output.show(html, printable(f"{root!r} {text.closing_line(root)}"))

    def _draw_live(self, probe: WidgetProbe | None) -> None:
        root = self.progress.tree()
        if self._output.widget:
            self._send_changes(root)
        elif probe and probe.works:
            self._show_widget(root)
        else:
            # The notebook may be saved now and read much later, so this says when it was true.
            moment = f"<div>As of {time.strftime('%H:%M:%S on %Y-%m-%d')}:</div>"
            self._output.show(moment + fragment(root, live=True), printable(repr(root)))

    def _show_widget(self, root: Node) -> None:
        from orchestrator._notebook.widgets.widgets import Widget

        def receive(command: dict[str, Any]) -> None:
            self._commands.append(command)
            self._wake.set()

        note = printable(f"This notebook was saved before the run of {root.name} had ended.")
        self._output.show_widget(Widget("tree", receive), f"<div>{escape(note)}</div>", note)

    def _obey_commands(self) -> None:
        while self._commands:
            command = self._commands.popleft()
            if command.get("type") == "hello":  # a new view, which has none of the rows
                self._sent = {}
            self._rows.obey(command)

    def _send_changes(self, root: Node) -> None:
        self._obey_commands()
        roots = self.progress.roots
        asking = {work for work in waiting_for_answers[:] if lineage(work)[-1] in roots}
        agents = {agent for work in asking if (agent := agent_of(work)) and not agent.ended}
        rows = self._rows.describe(root, {work.id for work in asking | agents if not work.ended})
        counts = self.progress.tally.agents.copy()
        counts.update(running=-len(agents), waiting=len(agents))
        if_lost = counts.copy()
        if_lost["stopped"] += if_lost.pop("running", 0) + if_lost.pop("waiting", 0)
        assert self._output.widget
        self._output.widget.send(
            {
                "type": "frame",
                "whole": not self._sent,
                "order": None if list(rows) == list(self._sent) else list(rows),
                "rows": {key: row for key, row in rows.items() if row != self._sent.get(key)},
                "span": contents.span(root),
                "header": header(root, counts),
                "headerIfLost": header(root, if_lost),
            }
        )
        self._sent = rows


def _without_the_cells_output(root: Node) -> Node:
    """Copy a tree without its pictures, and without its root's printed text and answer."""
    copy = _without_images(root, None)
    answer = root.result if root.status == "ok" else None
    for node in (copy, *(each for each in copy.children if each.kind in ("snippet", "model"))):
        node.output = ""
        if node.result == answer:
            node.result = ""
    return copy


def _without_images(node: Node, parent: Node | None) -> Node:
    copy = replace(node, parent=parent, images=[])
    copy.children = [_without_images(child, copy) for child in node.children]
    return copy
