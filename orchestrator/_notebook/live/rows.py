"""Chooses the rows of a live tree, and describes them as plain data for `static/tree.js`.

Only what is open is described, so the work does not grow with the size of the tree.
"""

import functools
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

from pygments.lexers import get_lexer_by_name
from pygments.token import (
    STANDARD_TYPES,
)

from orchestrator._display import contents, states, text
from orchestrator._display.previews import Previews
from orchestrator._display.text import printable
from orchestrator._notebook.live.progress import Progress
from orchestrator._records.trace import Node

Row = dict[str, Any]

_PAGE = 50
"""How many of a node's first children show, and as many of those that run and that failed."""
_LATEST = 3
_FEW_CHILDREN = 3
_OPEN_UP_TO_ROW = 60
_BYTES_OF_IMAGES = 4 * 2**20
_LABELS = contents.LABELS | {"group": contents.LABELS["agent"]}


class Rows:
    """Remembers what is open in one tree."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._chosen: dict[str, bool] = {}
        """Whether each node that the user has opened or closed is open. Its row always shows."""
        self._opened_by_default: set[str] = set()
        self._extra_pages = Counter[str]()
        self._shown: dict[str, Node] = {}
        self._bodies: dict[str, tuple[object, list[Row]]] = {}

    @property
    def opened(self) -> set[str]:
        """The ids of the nodes that the user has opened, unless a closed node hides them."""
        return {id for id, is_open in self._chosen.items() if is_open and id in self._shown}

    def obey(self, command: dict[str, Any]) -> None:
        """Do what the user asked for with a click."""
        kind, node = command.get("type"), self._shown.get(str(command.get("id")))
        if kind == "failures":
            for failure in self._progress.failures[:]:
                self._reveal(failure)
        elif node and kind == "open":
            self._reveal(node)
        elif node and kind == "close":
            self._chosen[node.id] = False
        elif node and kind == "more":
            self._reveal(node)
            self._extra_pages[node.id] += 2

    def describe(self, root: Node) -> dict[str, Row]:
        """Return the rows that show, in order, by their keys."""
        rows: dict[str, Row] = {}
        self._shown = {}
        self._add(root, 0, rows, by_default=True)
        previews = Previews(self._shown.values())
        for id, node in self._shown.items():
            rows[id]["brief"] = printable(text.brief(node, 120, previews))
        self._bodies = {id: body for id, body in self._bodies.items() if f"{id} body" in rows}
        return rows

    def _reveal(self, node: Node | None) -> None:
        while node:
            self._chosen[node.id] = True
            node = node.parent

    def _add(self, node: Node, depth: int, rows: dict[str, Row], *, by_default: bool) -> None:
        # A node that has opened by itself stays open, because somebody may be reading it.
        if by_default and len(rows) < _OPEN_UP_TO_ROW:
            self._opened_by_default.add(node.id)
        is_open = self._chosen.get(node.id, node.id in self._opened_by_default)
        self._shown[node.id] = node
        rows[node.id] = self._summary(node) | {"depth": depth, "open": is_open}
        if not is_open:
            return
        if fields := self._body(node):
            rows[f"{node.id} body"] = {"type": "body", "depth": depth + 1, "fields": fields}
        children = node.children[:]
        few = sum(child.kind == "agent" for child in children) <= _FEW_CHILDREN
        shown = self._select(children, _PAGE * (1 + self._extra_pages[node.id]))
        for child in shown:
            leads_on = child.kind == "snippet" or (few and _delegates(child))
            self._add(child, depth + 1, rows, by_default=leads_on and states.is_unfinished(child))
        hidden = len(children) - len(shown)
        if hidden or node.omitted:
            more = {"id": node.id, "hidden": hidden, "omitted": node.omitted}
            rows[f"{node.id} more"] = {"type": "more", "depth": depth + 1, **more}

    def _select(self, children: list[Node], limit: int) -> list[Node]:
        if len(children) <= limit + _LATEST:
            return children
        below, rest = self._progress.failures_below, children[limit:]
        running = (child for child in rest if child.status == "running")
        failed = (child for child in rest if child.error or child.id in below)
        kept = {*islice(running, limit), *islice(failed, limit), *rest[-_LATEST:]}
        return children[:limit] + [c for c in rest if c in kept or c.id in self._chosen]

    def _summary(self, node: Node) -> Row:
        return {
            "type": "node",
            "id": node.id,
            "kind": node.kind,
            "name": printable(node.name),
            "status": states.status(node),
            "state": printable(states.state(node)),
            "failures": self._progress.failures_below[node.id] if node.parent else 0,
            "spending": ", ".join(filter(None, [text.waiting(node), text.spent(node.usage)])),
            "started": node.started,
            "ended": node.ended,
            "waited": text.person_seconds(node),
        }

    def _body(self, node: Node) -> list[Row]:
        printed = self._progress.printed_by(node)
        version = (node.status, node.input, node.result, node.output, printed, len(node.images))
        if node.id not in self._bodies or self._bodies[node.id][0] != version:
            self._bodies[node.id] = version, list(_fields(node, node.output + printed))
        return self._bodies[node.id][1]


def _delegates(node: Node) -> bool:
    return any(call.kind == "agent" for step in node.children[-1:] for call in step.children[:10])


def _fields(node: Node, output: str) -> Iterator[Row]:
    first, last = _LABELS[node.kind]
    if node.kind == "snippet" and node.input:
        yield {"label": first, "spans": _highlighted(_clipped(node.input), node.name)}
    elif node.input:
        yield {"label": first, "spans": [("", _clipped(node.input))]}
    if corrected := node.details.get("corrected"):
        yield {"label": "corrected to", "spans": [("", _clipped(corrected))]}
    if output:
        yield {"label": "output", "spans": [("", _clipped(output))]}
    if images := list(contents.Images(_BYTES_OF_IMAGES).sources(node)):
        yield {"label": "images", "images": images}
    if node.result:
        label = contents.result_label(node, last)
        spans = [("", _clipped(node.result))]
        yield {"label": label, "spans": spans, "problem": states.has_failed(node)}


def _clipped(untrusted: str) -> str:
    return printable(contents.clipped(untrusted))


@functools.lru_cache(maxsize=64)
def _highlighted(code: str, language: str) -> list[tuple[str, str]]:
    """Split code into pieces, each with the class that Pygments gives it in HTML."""
    tokens = get_lexer_by_name(language, ensurenl=False).get_tokens(code)
    return [(STANDARD_TYPES.get(token, ""), piece) for token, piece in tokens]
