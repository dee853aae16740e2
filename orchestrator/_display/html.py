"""Renders a trace as HTML that runs no script and fetches nothing, so it works when saved.

A notebook that is not trusted loses its style sheet, and some viewers drop `style` attributes too.
So the tags alone must give the nesting and the emphasis, and text must separate the cells.
"""

import functools
import secrets
from collections import deque
from collections.abc import Container, Iterable, Iterator
from html import escape
from pathlib import Path

from orchestrator._display import contents, states, text
from orchestrator._display.page import standalone_page
from orchestrator._display.protocols import ShownNode
from orchestrator._display.rows import Row, outline
from orchestrator._display.summary import TraceSummary

_MAX_ROWS = 2000
"""The failures that the summary lists, and the rows above them, are shown even past this."""
_MAX_FAILURES = 500
_MAX_UNFINISHED = 200
_MAX_LIVE_ROWS = 60
_MAX_LIVE_FAILURES = 30
_RECENT = 5
_TAGS = {"name": "b", "state": "mark", "below": "mark"}
_INDENT = "margin:0 0 0 .3em;padding:0 0 0 1em;border-left:1px solid rgba(136,136,136,0.35)"


def fragment(root: ShownNode, *, live: bool = False, opened: Container[str] = ()) -> str:
    """Render a trace as HTML that can be embedded in a page or a notebook.

    With `live`, it has only a few nodes, and only their summary rows, because it is redrawn several
    times a second. The nodes whose ids are in `opened` start expanded, as do those above them.
    """
    rows = outline(root)
    chosen = [row for row in rows if not row.is_fold and row.node.id in opened]
    for row in {above for each in chosen for above in each.with_ancestors()}:
        row.is_open = True
    anchor = f"orc-{secrets.token_hex(4)}-"  # a notebook may show the same trace twice
    summary = TraceSummary(
        rows, anchor, _MAX_LIVE_FAILURES if live else _MAX_FAILURES, ranks=not live
    )
    tree = "".join(_Tree(rows, summary.linked.union(chosen), anchor, live).html(rows[0]))
    # The two `_ignore` classes keep a notebook from typesetting text between dollar signs as maths.
    return (
        '<div class="orc tex2jax_ignore mathjax_ignore" '
        f'style="overflow-wrap:break-word;{contents.span(rows[0].node)}">'
        f"<style>{style()}</style>{summary.html}{tree}</div>"
    )


def page(root: ShownNode) -> str:
    """Render a whole trace as one file, with search. It has a script, and fetches nothing."""
    return standalone_page(root, style())


def _rows_to_show(rows: list[Row], linked: Iterable[Row], live: bool) -> set[Row]:
    """Choose what needs attention, and then fill the room that is left from the top down."""
    nodes = (row for row in rows if not row.is_fold)
    unfinished = [r for r in nodes if states.is_unfinished(r.node)]
    needed = (rows[0], *linked, *unfinished[:_MAX_UNFINISHED])
    shown = {above for row in needed for above in row.with_ancestors()}
    room = (_MAX_LIVE_ROWS if live else _MAX_ROWS) - len(shown)
    # A fold says enough by itself, so what is inside one comes last.
    parents, folds = deque(sorted(shown, key=lambda row: row.index)), deque[Row]()
    while room > 0 and (parents or folds):
        children = (parents or folds).popleft().children
        for child in children[-_RECENT:] if live else children:
            if child not in shown and room > 0:
                shown.add(child)
                room -= 1
                (folds if child.is_fold else parents).append(child)
    return shown


class _Tree:
    def __init__(self, rows: list[Row], linked: set[Row], anchor: str, live: bool) -> None:
        self._root = rows[0].node
        self._shown = _rows_to_show(rows, linked, live)
        self._linked, self._anchor, self._live = linked, anchor, live
        self._fields = Fields(contents.Images())

    def html(self, row: Row) -> Iterator[str]:
        heading = contents.heading(row, self._root)
        yield f'<details class="{heading.classes}"{" open" if row.is_open else ""}>'
        yield summary_of(heading)
        # By this, the live tree's script finds the row that takes the place of one of its own.
        mark = "" if row.is_fold else f' data-node="{escape(row.node.id)}"'
        yield f'<blockquote class="in" style="{_INDENT}"{mark}>'
        if row in self._linked:
            yield _target(f"{self._anchor}{row.index}")
        has_fields = not (self._live or row.is_fold)
        yield self._fields.before_children(row.node) if has_fields else ""
        yield from self._children(row)
        yield self._fields.after_children(row.node) if has_fields else ""
        yield "</blockquote></details>"

    def _children(self, row: Row) -> Iterator[str]:
        hidden = failures = 0
        for child in row.children:
            if child in self._shown:
                yield _not_shown(hidden, failures)
                hidden = failures = 0
                yield from self.html(child)
            else:
                hidden += child.calls
                failures += child.failures
        yield _not_shown(hidden, failures)
        if not row.is_fold and (omitted := contents.omitted(row.node)):
            yield f'<div class="note">{omitted}</div>'


def _target(name: str) -> str:
    """Make a link's target. It goes inside its row, since a browser expands all that is around it.

    If JupyterLab finds a link's `id`, it only scrolls there, but it leaves a `name` to the browser.
    In an untrusted notebook it removes the `name` and the `template` tags, which uncovers the `id`.
    """
    return f'<a name="{name}"></a><template><a id="{name}"></a></template>'


def _not_shown(calls: int, failures: int) -> str:
    if not calls:
        return ""
    mark = f', with <mark class="below">{text.count(failures, "failure")}</mark>'
    return f'<div class="note">{calls:,} not shown here{mark if failures else ""}</div>'


def summary_of(heading: contents.Heading) -> str:
    words = figures = ""
    for name, value in heading.cells.items():
        if value:
            tag = _TAGS.get(name, "span")
            gap = " " if name in _TAGS or not words else "<i> &middot; </i>"
            cell = f'{gap}<{tag} class="{name}">{escape(value)}</{tag}>'
            if name.startswith("figure"):
                figures += cell
            else:
                words += cell
    track = '<span class="track"><i style="--from:{};--for:{}"></i></span>'.format(*heading.bar)
    return f'<summary>{words}<span class="figures">{figures}{track}</span></summary>'


class Fields:
    """Writes what is inside the rows of one display."""

    def __init__(self, images: contents.Images) -> None:
        self._images, self._code = images, contents.Highlighter()

    def before_children(self, node: ShownNode) -> str:
        label, given, _ = contents.given(node)
        return _field(label, self._code.html(node) if node.kind == "snippet" else escape(given))

    def after_children(self, node: ShownNode) -> str:
        return _field("images", self._images.html(node)) + "".join(
            _field(label, escape(value), is_problem)
            for label, value, is_problem in contents.results(node)
        )


def _field(label: str, html: str, is_problem: bool = False) -> str:
    return html and (
        f'<div class="{"row problem" if is_problem else "row"}"><small class="note">{label}</small>'
        f' <pre style="margin:0;white-space:pre-wrap">{html}</pre></div>'
    )


@functools.cache
def style() -> str:
    return Path(__file__).with_name("trace.css").read_text()
