"""Chooses the rows of a live tree, and writes each as the final tree does, for `static/tree.js`.

Only what is open is written, so the work does not grow with the size of the tree.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from html import escape
from itertools import islice
from typing import Any

from orchestrator._display import contents, html, states, text
from orchestrator._display.previews import Previews
from orchestrator._display.rows import Row
from orchestrator._notebook.live.progress import Progress
from orchestrator._records.approvals import AWAITING_APPROVAL
from orchestrator._records.trace import Node, lineage
from sandbox.embedding import sendable

_PAGE = 50
"""How many of a node's first children show, and as many of those that run and that failed."""
_LATEST = 3
_FEW_CHILDREN = 3
_OPEN_UP_TO_ROW = 60
_BYTES_OF_IMAGES = 4 * 2**20


class Rows:
    """Remembers what is open in one tree."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._chosen: dict[str, bool] = {}
        """Whether each node that the user has opened or closed is open. Its row always shows."""
        self._opened_by_default: set[str] = set()
        self._extra_pages = Counter[str]()
        self._shown: dict[str, Node] = {}
        self._bodies: dict[str, tuple[object, str]] = {}

    def being_read(self) -> set[str]:
        """Give the ids of all the open nodes that show, if the user has opened any of them."""
        if not any(self._chosen.get(id) for id in self._shown):
            return set()
        return set(filter(self._is_open, self._shown))

    def obey(self, command: dict[str, Any]) -> None:
        """Do what the user asked for with a click."""
        kind, node = command.get("type"), self._shown.get(str(command.get("id")))
        if kind == "failures":
            for failure in self._progress.tally.failures[:]:
                self._reveal(failure)
        elif node and kind == "open":
            self._reveal(node)
        elif node and kind == "close":
            self._chosen[node.id] = False
        elif node and kind == "more":
            self._reveal(node)
            self._extra_pages[node.id] += 2

    def describe(self, root: Node, asking: Collection[str] = ()) -> dict[str, str]:
        """Return the HTML of the rows that show, in order, by their keys.

        `asking` has the ids of the work that waits for the answer to a question.
        """
        rows: dict[str, str] = {}
        self._shown = {}
        self._add(root, rows, by_default=True)
        previews = Previews(self._shown.values())
        for id, node in self._shown.items():
            shown = replace(node, error=AWAITING_APPROVAL) if id in asking else node
            rows[id] = self._heading(shown, root, text.brief(node, 120, previews), rows[id])
        self._bodies = {id: body for id, body in self._bodies.items() if f"{id} body" in rows}
        return rows

    def _reveal(self, node: Node) -> None:
        self._chosen |= {each.id: True for each in lineage(node)}

    def _is_open(self, id: str) -> bool:
        return self._chosen.get(id, id in self._opened_by_default)

    def _add(self, node: Node, rows: dict[str, str], depth: int = 0, *, by_default: bool) -> None:
        """A node's own row gets only its attributes here, since its preview depends on the rest."""
        # A node that has opened by itself stays open, because somebody may be reading it.
        if by_default and len(rows) < _OPEN_UP_TO_ROW:
            self._opened_by_default.add(node.id)
        self._shown[node.id] = node
        rows[node.id] = _place(node, depth)
        if not self._is_open(node.id):
            return
        rows[node.id] += " open"
        below = _place(node, depth + 1)
        if fields := self._body(node):
            rows[f"{node.id} body"] = f'<div class="orc-body" {below}>{fields}</div>'
        children = node.children[:]
        few = sum(child.kind == "agent" for child in children) <= _FEW_CHILDREN
        shown = self._select(children, _PAGE * (1 + self._extra_pages[node.id]))
        for child in shown:
            leads_on = child.kind == "snippet" or (few and _delegates(child))
            self._add(child, rows, depth + 1, by_default=leads_on and states.is_unfinished(child))
        hidden, omitted = len(children) - len(shown), contents.omitted(node)
        button = f"<button>Show more ({hidden:,} hidden)</button> " if hidden else ""
        if hidden or omitted:
            rows[f"{node.id} more"] = f'<div class="note" {below}>{button}{omitted}</div>'

    def _select(self, children: list[Node], limit: int) -> list[Node]:
        if len(children) <= limit + _LATEST:
            return children
        below, rest = self._progress.tally.failures_below, children[limit:]
        running = (child for child in rest if child.status == "running")
        failed = (child for child in rest if child.error or child.id in below)
        kept = {*islice(running, limit), *islice(failed, limit), *rest[-_LATEST:]}
        return children[:limit] + [c for c in rest if c in kept or c.id in self._chosen]

    def _heading(self, node: Node, root: Node, brief: str, place: str) -> str:
        failures = self._progress.tally.failures_below[node.id] if node.parent else 0
        heading = contents.heading(Row(node, preview=brief), root)
        heading.cells["below"] = f"{failures:,} failed below" if failures else ""
        start = f'<details class="orc-node {heading.classes}" {place}>'
        return sendable(f"{start}{html.summary_of(heading)}</details>")

    def _body(self, node: Node) -> str:
        printed = self._progress.printed_by(node)
        version = (node.status, node.input, node.result, node.output, printed, len(node.images))
        if node.id not in self._bodies or self._bodies[node.id][0] != version:
            fields = html.Fields(contents.Images(_BYTES_OF_IMAGES))
            now = replace(node, input=contents.clipped(node.input), output=node.output + printed)
            body = sendable(fields.before_children(now) + fields.after_children(now))
            self._bodies[node.id] = version, body
        return self._bodies[node.id][1]


def header(root: Node, agents: Counter[str]) -> str:
    """Count the agents in each state, in a form in which a click shows those that failed."""
    counts = ""
    for state in ("running", "waiting", "finished", "failed", "stopped"):
        words = f"{agents[state]:,} {state}"
        if agents[state]:
            tag = "button" if state == "failed" else "span"
            counts += f'<{tag} class="orc-count orc-count-{state}">{words}</{tag}>'
        elif state in ("finished", "failed"):
            counts += f'<span class="orc-count">{words}</span>'
    total = f"{text.spent(root.usage) or 'nothing spent'}, {text.seconds(root)}"
    return f'<div class="orc-header"><b>Agents</b>{counts}<span>{total}</span></div>'


def _place(node: Node, depth: int) -> str:
    return f'data-id="{escape(node.id)}" style="--depth:{depth}"'


def _delegates(node: Node) -> bool:
    return any(call.kind == "agent" for step in node.children[-1:] for call in step.children[:10])
