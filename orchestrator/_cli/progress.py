"""A run's progress, on standard error: a live tree on a terminal, and plain lines otherwise."""

import sys
from collections.abc import Iterator
from itertools import islice

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from orchestrator._display import states, text
from orchestrator._display.joining import continues, joined
from orchestrator._display.previews import Previews
from orchestrator._records.events import DeltasDiscarded, Ended, Event, Started, TextDelta
from orchestrator._records.trace import Node, lineage

_STYLES = {
    "running": "blue",
    "ok": "green",
    "error": "red",
    "waiting": "yellow",
    "denied": "yellow",
    "cancelled": "dim",
}
_RECENT = 4
_SIBLINGS_COMPARED = 10
_BRIEF_LENGTH = 60


class TerminalProgress:
    """An event listener that shows the progress of one run at a time."""

    def __init__(self, *, quiet: bool) -> None:
        self.root: Node | None = None
        self._earlier_parts: list[Node] = []
        """The roots of this turn before each of its pauses."""
        self._quiet = quiet
        self._console = Console(file=sys.stderr) if sys.stderr.isatty() else None
        self._live: Live | None = None
        self._questions = 0
        self._words: dict[Node, list[str]] = {}
        """What the root agent's model has written in each of its requests of this turn."""

    @property
    def is_live(self) -> bool:
        return self._console is not None

    def begin_turn(self) -> None:
        self.root, self._earlier_parts, self._words = None, [], {}

    @property
    def whole_turn(self) -> Node | None:
        """The latest turn as one node, with what it did before each of its pauses."""
        return self.root and joined([*self._earlier_parts, self.root])

    def __call__(self, event: Event) -> None:
        if isinstance(event, Started | Ended):
            self._show(event.node, started=isinstance(event, Started))
        elif isinstance(event, TextDelta) and event.depth == 0:
            self._words.setdefault(event.node, []).append(event.text)
            self._draw(not self._questions)
        elif isinstance(event, DeltasDiscarded):
            self._words.pop(event.node, None)

    def _show(self, node: Node, *, started: bool) -> None:
        if node.parent is None and node is not self.root:
            if self.root and continues(node, self.root):
                self._earlier_parts.append(self.root)
            self.root = node
        if self._console:
            if node.kind == "tool" and node.details.get("asks_a_person"):
                self._questions += 1 if started else -1
            # The tree is hidden while a person is being asked a question, or it would be drawn over
            # the question.
            is_running = self.root and self.root.status == "running"
            has_content = self._words or not self._quiet
            self._draw(bool(is_running and has_content and not self._questions))
        if self._quiet:
            return
        if not self._console and (not started or node.kind == "agent"):
            text.write(row(node, len(lineage(node.parent))).plain, sys.stderr)
        if node is self.root and not started:
            if self._console:
                self._console.print(self._tree(), no_wrap=True, overflow="ellipsis")
            text.write(text.closing_line(self.whole_turn or node), sys.stderr)

    def _draw(self, wanted: bool) -> None:
        if wanted and not self._live:
            self._live = Live(
                console=self._console,
                get_renderable=self._tree_and_words,
                transient=True,
                refresh_per_second=8,
            )
            self._live.start(refresh=True)
        elif self._live and not wanted:
            self._live.stop()
            self._live = None

    def _tree_and_words(self) -> Group:
        """The words are erased with the tree, since the answer then goes to standard output."""
        assert self._console
        width, height = self._console.size
        written = "\n\n".join("".join(words) for words in list(self._words.values()))
        lines = Text(text.visible(written[-width * height :])).wrap(self._console, width)
        latest = list(lines)[-(height * 2 // 3) :] if written else []
        rows = [] if self._quiet else self._tree().renderables[: height - 2 - len(latest)]
        return Group(*rows, *latest)

    def _tree(self) -> Group:
        # Joining reads the whole tree, which is too slow to do at every redraw of every run.
        is_joined = self._earlier_parts or (self.root and self.root.ended)
        root = self.whole_turn if is_joined else self.root
        assert self._console and root
        rows = list(islice(_rows(root, 0), self._console.height - 2))
        return Group(*rows)


def _rows(node: Node, depth: int) -> Iterator[Text]:
    yield row(node, depth)
    # Below the root and its children, a finished node is shown without its children.
    if depth > 1 and not states.is_unfinished(node):
        return
    children = node.children[:]
    shown = [c for c in children[:-_RECENT] if states.is_unfinished(c)] + children[-_RECENT:]
    if hidden := len(children) + node.omitted - len(shown):
        yield Text(f"{'  ' * (depth + 1)}({hidden:,} more)", "dim")
    for child in shown:
        yield from _rows(child, depth + 1)


def row(node: Node, depth: int) -> Text:
    """Describe a node in one line. It is a `Text`, so that rich reads none of it as markup."""
    spent = text.spent(node.usage)
    figures = filter(None, [text.seconds(node), text.waiting(node), spent])
    is_cut = node.parent and len(node.input) > _BRIEF_LENGTH
    siblings = node.parent.children[:_SIBLINGS_COMPARED] if node.parent and is_cut else []
    brief = text.brief(node, _BRIEF_LENGTH, Previews([node, *siblings]))
    return Text.assemble(
        f"{'  ' * depth}{node.kind} ",
        (text.visible(node.name), "bold" if node.kind == "agent" else ""),
        (f" {states.state(node) or 'ok'}", _STYLES[states.status(node)]),
        (f" ({', '.join(figures)}) {brief}".rstrip(), "dim"),
        no_wrap=True,
        overflow="ellipsis",
    )
