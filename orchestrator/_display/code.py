"""Shows a snippet's code as HTML, with its failing line marked."""

import functools
import re
from html import escape

from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name

from orchestrator._display import text
from orchestrator._display.protocols import ShownNode

_CHARACTERS_HIGHLIGHTED = 500_000
"""Pygments is slow, so a display colours only this much code, beside that of failed snippets."""
_OMISSION = re.compile(r"^\[[\d,]+ characters omitted\]$", re.MULTILINE)


class Highlighter:
    """Colours the code of one display."""

    def __init__(self) -> None:
        self._room = {False: _CHARACTERS_HIGHLIGHTED, True: _CHARACTERS_HIGHLIGHTED}
        self._done: dict[tuple[str, str], str] = {}

    def html(self, snippet: ShownNode) -> str:
        source, failed = text.visible(snippet.input), text.has_failed(snippet)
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
