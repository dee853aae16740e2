"""What a row says: its texts, its code and its images. Every display lays these out."""

import functools
import re
from collections import Counter
from collections.abc import Iterator
from html import escape
from typing import NamedTuple

from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name

from orchestrator._display import media, spans, states, text
from orchestrator._display.protocols import ShownImage, ShownNode
from orchestrator._display.rows import Row
from orchestrator._display.text import visible

_OUTPUT_LENGTH = 20_000
_BYTES_OF_IMAGES = 20 * 2**20
_NAMES_IN_A_FOLD = 3
_LABELS = {
    "agent": ("task", "answer"),
    "model": ("told", "reply"),
    "snippet": ("code", "value"),
    "tool": ("given", "result"),
    "group": ("", ""),
}
"""What the input and the result of each kind of node are called."""
_CHARACTERS_HIGHLIGHTED = 500_000
"""Pygments is slow, so a display colours only this much code, beside that of failed snippets."""
_OMISSION = re.compile(r"^\[[\d,]+ characters omitted\]$", re.MULTILINE)


class Heading(NamedTuple):
    classes: str
    cells: dict[str, str]
    """The text of each cell, by its class. An empty one is left out."""
    bar: tuple[float, float]
    """The seconds from the root's start to its own, and that it lasts. `span` gives the scale."""


class Field(NamedTuple):
    label: str
    text: str
    is_problem: bool = False


def heading(row: Row, root: ShownNode) -> Heading:
    if row.is_fold:
        return _fold_heading(row, root)
    node, below = row.node, row.failures_below
    cells = {
        "kind": node.kind,
        "name": visible(node.name),
        "state": visible(states.state(node)),
        "below": f"{text.count(below, 'failure')} inside" if below else "",
        "brief": text.one_line(node.result if node.kind == "model" else row.preview, 80),
        "figure wait": text.waiting(node),
        "figure": text.spent(node.usage),
        "figure time": text.seconds(node),
    }
    bar = _bar(node.started, spans.end_of(node), root)
    return Heading(f"{node.kind} {states.status(node)}", cells, bar)


def _fold_heading(row: Row, root: ShownNode) -> Heading:
    nodes = [child.node for child in row.children]
    names = Counter(node.name for node in nodes)
    listed = [f"{name} ({number:,})" for name, number in names.most_common(_NAMES_IN_A_FOLD)]
    others = ["and others"] if len(names) > _NAMES_IN_A_FOLD else []
    brief = nodes[0].name if len(names) == 1 else ", ".join(listed + others)
    title = f"{text.count(len(nodes), f'{nodes[0].kind} call')} succeeded"
    spent = text.spent(text.total_usage(nodes))
    decisions = Counter(filter(None, map(states.decision, nodes)))
    decided = ", ".join(f"{number:,} {decision}" for decision, number in decisions.items())
    start, end = min(node.started for node in nodes), max(map(spans.end_of, nodes))
    waits = spans.union(span for node in nodes for span in spans.person_waits(node))
    idle = waits and spans.without(waits, (span for node in nodes for span in spans.at_work(node)))
    took = text.duration(max(end - start - spans.length(idle), 0))
    cells = {"name": title, "state": decided, "brief": text.one_line(brief, 80)}
    cells |= {"figure": spent, "figure time": took}
    return Heading("fold ok", cells, _bar(start, end, root))


def _bar(start: float, end: float, root: ShownNode) -> tuple[float, float]:
    return float(f"{start - root.started:.4g}"), float(f"{end - start:.4g}")


def span(root: ShownNode) -> str:
    """Give the style that tells the bars below it how many seconds the whole timeline has."""
    return f"--span:{max(spans.end_of(root) - root.started, 1e-6):.4g}"


def given(node: ShownNode) -> Field:
    """Give the field that comes before a node's children."""
    return Field(_LABELS[node.kind][0], visible(node.input))


def results(node: ShownNode) -> list[Field]:
    """List the fields that come after a node's children."""
    failed = states.has_failed(node)
    fields = (
        ("corrected to", node.details.get("corrected", ""), False),
        ("counted", _counted_failures(node), bool(states.counted_failures(node))),
        ("output", clipped(node.output), False),
        (_result_label(node), node.result, failed),
        ("raised", "" if states.is_denied(node) else text.origin(node), True),
        ("exposed by", ", ".join(node.details.get("exposed_by", ())), False),
        ("waited", _waits(node), False),
        ("budget", _budgets(node), False),
    )
    return [Field(label, visible(value), problem) for label, value, problem in fields if value]


def _result_label(node: ShownNode) -> str:
    if node.status in ("error", "cancelled"):
        return "stopped" if node.status == "cancelled" else states.status(node)
    return "answer" if "asks_a_person" in node.details else _LABELS[node.kind][1]


def omitted(node: ShownNode) -> str:
    return f"and {node.omitted:,} more that the trace had no room for" if node.omitted else ""


class Images:
    """Embeds the images and other media of one display, until they take more bytes than `room`."""

    def __init__(self, room: int = _BYTES_OF_IMAGES) -> None:
        self._room = room

    def _fitting(self, node: ShownNode) -> Iterator[ShownImage]:
        for each in node.images:
            if media.can_embed(each) and len(each.data) <= self._room:
                self._room -= len(each.data)
                yield each

    def html(self, node: ShownNode) -> str:
        tags = [media.element(each, n) for n, each in enumerate(self._fitting(node), 1)]
        hidden = node.details.get("omitted_images", 0) + len(node.images) - len(tags)
        return "".join(tags) + (f"[{hidden:,} not shown]" if hidden else "")


def _counted_failures(node: ShownNode) -> str:
    line = "{count:,} more of {kind} {name} {error}, the first being: {message}"
    return "\n".join(map(line.format_map, node.omitted_failures))


def clipped(output: str) -> str:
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


class Highlighter:
    """Colours the code of one display."""

    def __init__(self) -> None:
        self._room = {False: _CHARACTERS_HIGHLIGHTED, True: _CHARACTERS_HIGHLIGHTED}
        self._done: dict[tuple[str, str], str] = {}

    def html(self, snippet: ShownNode) -> str:
        source, failed = text.visible(snippet.input), states.has_failed(snippet)
        if (key := (source, snippet.name)) not in self._done:
            self._room[failed] -= len(source)
            self._done[key] = _coloured(*key) if self._room[failed] >= 0 else escape(source)
        html = self._done[key]
        number = snippet.details.get("line")
        return _marked(html, number) if number and _is_shown(number, source) else html


def _is_shown(line: int, source: str) -> bool:
    """If the middle of the code was cut out, the lines after that cannot be counted."""
    omission = _OMISSION.search(source)
    start = source[: omission.start() - 1] if omission else source.rstrip()
    return 1 <= line <= start.count("\n") + 1


def _marked(html: str, number: int) -> str:
    lines = html.split("\n")  # Pygments closes its tags at the end of each line
    note = f'<b class="where">  &larr; line {number} failed</b>'
    lines[number - 1] = f"<mark>{lines[number - 1].rstrip()}{note}</mark>"
    return "\n".join(lines)


@functools.lru_cache(maxsize=256)
def _coloured(source: str, language: str) -> str:
    """It needs no `escape`, because Pygments escapes it. Blank lines stay, since they count."""
    lexer = get_lexer_by_name(language, stripnl=False)
    return highlight(source, lexer, HtmlFormatter(nowrap=True)).rstrip()
