"""The standalone page. It holds every row as data, and its script draws those that are in view."""

import base64
import hashlib
import json
from html import escape
from pathlib import Path
from typing import Any

from orchestrator._display import contents, states, text
from orchestrator._display.protocols import ShownNode
from orchestrator._display.rows import Row, outline
from orchestrator._display.summary import TraceSummary

_MAX_FAILURES = 2000
"""How many the summary lists. The tree has them all."""
_CONTROLS = """<div class="explorer"><div class="controls">
<input type="search" id="search" aria-label="Search"
 placeholder="Search names, tasks, code, output and errors">
<label><input type="checkbox" id="only-failures"> Only failures</label>
<button id="expand">Expand all</button><button id="collapse">Collapse all</button>
<span id="found" class="note" role="status"></span></div>
<noscript>The tree needs JavaScript.</noscript><div id="tree"></div></div>"""


def standalone_page(root: ShownNode, shared_style: str) -> str:
    rows = outline(root)
    root = rows[0].node
    script, style = (Path(__file__).with_name(n).read_text() for n in ("page.js", "page.css"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # Only this one script may run, even if some text should ever escape from its quoting.
    policy = (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
        "img-src data:; media-src data:; base-uri 'none'; form-action 'none'"
    )
    name = escape(text.visible(root.name))
    task = escape(text.one_line(root.input, 200))
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta name="color-scheme" content="light dark">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        f"<title>{name}</title><style>{shared_style}{style}</style>"
        f'<body><main class="orc" style="{contents.span(root)}">'
        f'<h1>{name} <span class="note">{task}</span></h1>'
        f"{TraceSummary(rows, 'row-', _MAX_FAILURES, ranks=True).html}{_CONTROLS}</main>"
        f'<script type="application/json" id="data">{_data(rows)}</script>'
        f"<script>{script}</script></body></html>\n"
    )


def _data(rows: list[Row]) -> str:
    """Write the rows as `page.js` reads them. Texts repeat a lot, so each is written only once."""
    texts, code, images = {"": 0}, contents.Highlighter(), contents.Images()
    cells = list(contents.heading(rows[0], rows[0].node).cells)

    def number(value: str) -> int:
        return texts.setdefault(value, len(texts))

    def packed(row: Row) -> list[Any]:
        node, heading = row.node, contents.heading(row, rows[0].node)
        fields = [] if row.is_fold else [contents.given(node), *contents.results(node)]
        counted = states.counted_failures(node)
        is_snippet = node.kind == "snippet" and not row.is_fold
        return [
            row.parent.index if row.parent else -1,
            number(heading.classes),
            [number(heading.cells.get(name, "")) for name in cells],
            heading.bar,
            [(number(label), number(value), int(problem)) for label, value, problem in fields],
            number(code.html(node)) if is_snippet else 0,
            0 if row.is_fold else number(images.html(node)),
            0 if row.is_fold else number(contents.omitted(node)),
            int(row.is_open),
            0 if row.is_fold else row.has_failed + sum(each["count"] for each in counted),
        ]

    data = {"cells": cells, "rows": list(map(packed, rows)), "texts": list(texts)}
    # With no "<" in it, no text can end the element that holds it.
    return json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
