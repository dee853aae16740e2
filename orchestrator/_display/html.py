"""Renders a trace as HTML that runs no script and fetches nothing, so it works when saved."""

import base64
import functools
from collections.abc import Iterator
from html import escape
from pathlib import Path

from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name

from orchestrator._display import text
from orchestrator._display.protocols import ShownNode

_MAX_NODES = 5000
_MAX_LIVE_NODES = 60
_OPEN_UP_TO = 30
"""If a node has more children than this, they all start collapsed."""
_OUTPUT_LENGTH = 20_000
_BYTES_OF_IMAGES = 20 * 2**20
# SVG is not among these, because it can hold a script.
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_LABELS = {
    "agent": ("task", "answer"),
    "model": ("told", "reply"),
    "snippet": ("code", "value"),
    "tool": ("given", "result"),
    "group": ("", ""),
}


def fragment(root: ShownNode, *, live: bool = False) -> str:
    """Render a trace as HTML that can be embedded in a page or a notebook.

    With `live`, it has only a few nodes, and only their summary rows, because it is redrawn several
    times a second.
    """
    rows = "".join(_Tree(root, live).node(root, opened=True))
    footer = f'<div class="note">{escape(text.closing_line(root))}</div>'
    # The two `_ignore` classes keep a notebook from typesetting text between dollar signs as maths.
    return (
        f'<div class="orc tex2jax_ignore mathjax_ignore"><style>{_style()}</style>'
        f"{rows}{footer}</div>"
    )


def page(root: ShownNode) -> str:
    policy = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="color-scheme" content="light dark">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        f"<title>{escape(root.name)}</title><body>{fragment(root)}</body></html>\n"
    )


class _Tree:
    def __init__(self, root: ShownNode, live: bool) -> None:
        self._start = root.started
        self._span = max(text.end_of(root) - root.started, 1e-6)
        self._live = live
        self._left = _MAX_LIVE_NODES if live else _MAX_NODES
        self._room_for_images = _BYTES_OF_IMAGES

    def node(self, node: ShownNode, opened: bool) -> Iterator[str]:
        self._left -= 1
        yield f'<details class="{node.kind} {text.status(node)}"{" open" if opened else ""}>'
        yield f'<summary>{self._summary(node)}</summary><div class="in">'
        first, last = _LABELS[node.kind]
        if not self._live:
            shown = _code(node.input, node.name) if node.kind == "snippet" else _safe(node.input)
            yield _row(first, shown)
        yield from self._children(node)
        if not self._live:
            yield _row("output", _safe(_clipped(node.output)))
            yield _row("images", "".join(self._images(node)))
            label = text.status(node) if node.error else last
            yield _row(label, _safe(node.result), text.has_failed(node))
            yield _row("waited", _safe(_waits(node)))
            yield _row("budget", _safe(_budgets(node)))
        yield "</div></details>"

    def _images(self, node: ShownNode) -> Iterator[str]:
        hidden = node.details.get("omitted_images", 0)
        for image in node.images:
            if image.media_type in _IMAGE_TYPES and len(image.data) <= self._room_for_images:
                self._room_for_images -= len(image.data)
                source = f"data:{image.media_type};base64,{base64.b64encode(image.data).decode()}"
                yield f'<img src="{source}" alt="An image that the snippet showed">'
            else:
                hidden += 1
        if hidden:
            yield f"[{hidden:,} not shown]"

    def _children(self, node: ShownNode) -> Iterator[str]:
        children = node.children[:]
        if self._live:  # show only the running children and the latest ones
            recent = children[-5:]
            children = [c for c in children if c.status == "running" or c in recent]
        shown = 0
        for child in children:
            if self._left <= 0:
                break
            shown += 1
            # The root's own snippets and agents start expanded. Any other node does so only if it
            # is running, is waiting or has failed, which shows the path to what needs attention.
            top = node.parent is None and child.kind in ("snippet", "agent")
            notable = child.status == "running" or (child.error and child.kind != "model")
            few = len(children) <= _OPEN_UP_TO
            yield from self.node(child, bool(few and (top or notable)))
        if hidden := len(node.children) + node.omitted - shown:
            yield f'<div class="note">and {hidden:,} more</div>'

    def _summary(self, node: ShownNode) -> str:
        left = 100 * (node.started - self._start) / self._span
        width = 100 * (text.end_of(node) - node.started) / self._span
        left = min(left, 99)
        bar = f"margin-left:{left:.1f}%;width:{min(width, 100 - left):.1f}%"
        brief = node.result if node.kind == "model" else node.input
        cells = {
            "kind": node.kind,
            "name": node.name,
            "state": "" if node.status == "ok" else text.state(node),
            "brief": text.one_line(brief, 80) or " ",
            "figure wait": text.waiting(node),
            "figure": text.spending(node.usage) if node.usage.tokens else "",
            "figure time": text.seconds(node),
        }
        spans = "".join(f'<span class="{c}">{_safe(v)}</span>' for c, v in cells.items() if v)
        return f'{spans}<span class="track"><i style="{bar}"></i></span>'


def _row(label: str, html: str, problem: bool = False) -> str:
    kind = "row problem" if problem else "row"
    return html and f'<div class="{kind}"><span class="note">{label}</span><pre>{html}</pre></div>'


def _safe(untrusted: str) -> str:
    return escape(text.visible(untrusted))


def _clipped(output: str) -> str:
    more = len(output) - _OUTPUT_LENGTH
    return f"{output[:_OUTPUT_LENGTH]}\n[and {more:,} more characters]" if more > 0 else output


def _waits(node: ShownNode) -> str:
    return "\n".join(
        f"{text.duration(wait['seconds'])} for {wait['limit']}"
        for wait in node.details.get("waits", ())
    )


def _budgets(node: ShownNode) -> str:
    return "\n".join(
        f"{line['subject']}: {round(line['used'], 4):,g} of {line['allowed']:,g} ({line['limit']})"
        for line in node.details.get("budgets", ())
    )


@functools.lru_cache(maxsize=256)
def _code(source: str, language: str) -> str:
    """Highlight source code as HTML. It needs no `escape`, because Pygments escapes it."""
    formatter = HtmlFormatter(nowrap=True)
    return highlight(text.visible(source), get_lexer_by_name(language), formatter).rstrip()


@functools.cache
def _style() -> str:
    return Path(__file__).with_name("trace.css").read_text()
