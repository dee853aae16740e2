"""The summary above a tree: its counts, its failures, and its costliest and slowest agents."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from typing import Any

from orchestrator._display import spans, states, text
from orchestrator._display.previews import in_common
from orchestrator._display.protocols import ShownNode, ShownUsage
from orchestrator._display.rows import Row, failures_to_show

_LISTED = 12
"""How many entries are in view. The others take a click."""
_REPEATS = 3
"""Failures of one sort share an entry if there are more of them than this."""
_RANKED = 3
_MESSAGE_LENGTH = 300
_STEPS_IN_A_PATH = 3


class TraceSummary:
    """Links to a row by the id `anchor` followed by its index. `linked` has those rows."""

    def __init__(self, rows: list[Row], anchor: str, most_failures: int, *, ranks: bool) -> None:
        self._rows = [row for row in rows if not row.is_fold]
        self._anchor = anchor
        self.linked: set[Row] = set()
        parts = [self._headline(), self._failures(most_failures), self._notes(most_failures)]
        parts.append(self._ranks() if ranks else "")
        self.html = f'<div class="overview">{"".join(parts)}</div>'

    def _headline(self) -> str:
        root = self._rows[0]
        verdict, tone = _verdict(root)
        agents = Counter(_state(row) for row in self._rows if row.node.kind == "agent")
        figures = [text.closing_line(root.node)]
        if agents.keys() - {"finished"}:
            order = ("running", "waiting", "finished", "failed", "denied", "cancelled")
            figures.append("Agents: " + ", ".join(f"{agents[s]:,} {s}" for s in order if agents[s]))
        if decided := Counter(filter(None, (states.verdict(row.node) for row in self._rows))):
            figures.append("Calls: " + ", ".join(f"{n:,} {v}" for v, n in sorted(decided.items())))
        if omitted := sum(row.node.omitted for row in self._rows):
            figures.append(f"{text.count(omitted, 'call')} folded for lack of room")
        spans = "".join(f"<i> &middot; </i><span>{escape(each)}</span>" for each in figures)
        return f'<div class="headline"><b class="verdict {tone}">{verdict}</b>{spans}</div>'

    def _failures(self, most: int) -> str:
        alike: dict[object, list[ShownNode]] = defaultdict(list)
        for row in self._rows:
            if row.has_failed:
                alike[text.sort_of(row.node)].append(row.node)
        shown: dict[object, list[Row]] = defaultdict(list)
        for row in failures_to_show(self._rows, most):
            sort = text.sort_of(row.node)
            shown[sort if len(alike[sort]) > _REPEATS else row].append(row)
        entries, unlisted = [], sum(map(len, alike.values()))
        for key, rows in shown.items():
            if isinstance(key, Row):
                entries.append(self._failure(key, _inside_a_failure(key) in shown))
                unlisted -= 1
            else:
                entries.append(self._repeated(rows, alike[key]))
                unlisted -= len(alike[key])
        counted = [(row, each) for row in self._rows for each in states.counted_failures(row.node)]
        entries += [self._counted(*each) for each in counted[:most]]
        unlisted += sum(each["count"] for _, each in counted[most:])
        if unlisted:
            entries.append(_not_listed(unlisted))
        return _first_in_view(entries, "failures")

    def _notes(self, most: int) -> str:
        """List the calls that were cut off, and then those that somebody decided on."""
        rows = [row for row in self._rows if states.may_have_had_effect(row.node)]
        cut_off = set(rows)
        rows += [row for row in self._rows if states.verdict(row.node) and row not in cut_off]
        rows = [row for row in rows if not row.has_failed]  # those are listed already
        entries = [self._note(row) for row in rows[:most]]
        if rows[most:]:
            entries.append(f'<li class="note">and {len(rows) - most:,} more</li>')
        return _first_in_view(entries, "notes")

    def _note(self, row: Row) -> str:
        node = row.node
        said = "" if node.kind == "agent" else row.preview
        if "corrected" in node.details:
            said = f"{text.one_line(said, 80)} \u2192 {node.details['corrected']}"
        elif states.verdict(node) == "answered":
            said = f"{text.one_line(said, 80)} \u2192 {node.result}"
        title = self._link(row, f"{node.kind} {_named(row)}")
        return f"<li>{title} {_state_of(states.state(node))}{_place(row)} {_sample(said)}</li>"

    def _failure(self, row: Row, is_nested: bool = False) -> str:
        node = row.node
        title = self._link(row, f"{node.kind} {_named(row)}")
        place = "" if is_nested else _place(row)
        line = f"{title} {_state_of(states.state(node))}{place} {_message([node])}"
        return f'<li class="nested">{line}</li>' if is_nested else f"<li>{line}</li>"

    def _repeated(self, rows: list[Row], alike: list[ShownNode]) -> str:
        node, total = rows[0].node, len(alike)
        title = self._link(rows[0], f"{node.kind} {node.name}")
        each = [self._failure(row) for row in rows]
        if total > len(rows):
            each.append(_not_listed(total - len(rows)))
        return (
            f"<li>{title} {_state_of(node.error)} <b>{total:,} times</b> {_message(alike)}"
            f'<details class="more"><summary>each one</summary>{_list(each)}</details></li>'
        )

    def _counted(self, row: Row, failures: Any) -> str:
        is_mixed = failures["name"] == "(others)"  # they share neither a kind nor an error
        title = self._link(row, "others" if is_mixed else f"{failures['kind']} {failures['name']}")
        times = f"<b>{text.count(failures['count'], 'more time')}</b>, counted and not kept"
        return (
            f"<li>{title} {_state_of(failures['error'])} {times}{_place(row)} "
            f'<span class="note">the first was</span> {_sample(failures["message"])}</li>'
        )

    def _ranks(self) -> str:
        shares = [_share_of(row) for row in self._rows if row.node.kind == "agent"]
        if len(shares) < _RANKED:
            return ""
        paying = (share for share in shares if text.spent(share.usage))
        costliest = heapq.nlargest(_RANKED, paying, lambda s: (s.usage.cost or 0, s.usage.tokens))
        slowest = heapq.nlargest(_RANKED, shares, lambda share: share.seconds)
        lists = (
            self._ranking("Costliest", [(s.row, text.spent(s.usage)) for s in costliest]),
            self._ranking("Slowest", [(s.row, text.duration(s.seconds)) for s in slowest]),
        )
        return f'<div class="ranks">{"".join(lists)}</div>'

    def _ranking(self, title: str, figures: list[tuple[Row, str]]) -> str:
        items = "".join(
            f'<li>{self._link(row, _named(row))}<i>: </i><span class="figure">{figure}</span></li>'
            for row, figure in figures
        )
        note = '<span class="note">not counting their sub-agents</span>'
        return items and f"<div><b>{title} agents</b> {note}<ol>{items}</ol></div>"

    def _link(self, row: Row, label: str) -> str:
        self.linked.add(row)
        return f'<a href="#{self._anchor}{row.index}">{escape(text.visible(label))}</a>'


def _verdict(root: Row) -> tuple[str, str]:
    """Give the words at the head of a summary, and their tone."""
    ending = {"cancelled": "Stopped", "denied": "Ended by a denial"}.get(states.status(root.node))
    if root.failures:
        failures = text.count(root.failures, "failure")
        return f"{ending}, with {failures}" if ending else failures, "bad"
    if ending:
        return ending, "quiet"
    if states.is_unfinished(root.node):
        return "No failures so far", "quiet"
    return "No failures", "good"


def _state(row: Row) -> str:
    status = states.status(row.node)
    return "failed" if row.has_failed else "finished" if status == "ok" else status


def _state_of(error: str | None) -> str:
    return f'<mark class="state">{escape(text.visible(error or ""))}</mark>'


def _list(entries: list[str], kind: str = "failures") -> str:
    return f'<ul class="{kind}">{"".join(entries)}</ul>' if entries else ""


def _first_in_view(entries: list[str], kind: str) -> str:
    html = _list(entries[:_LISTED], kind)
    if rest := entries[_LISTED:]:
        title = f"<summary>and {len(rest):,} more</summary>"
        html += f'<details class="more">{title}{_list(rest, kind)}</details>'
    return html


def _not_listed(number: int) -> str:
    return f'<li class="note">and {number:,} more, which <code>trace.failures()</code> lists</li>'


def _message(nodes: list[ShownNode]) -> str:
    """Say only what is true of all these failures."""
    message = in_common([text.one_line(node.result, _MESSAGE_LENGTH) for node in nodes])
    origins = set(map(text.origin, nodes))
    origin = escape(text.visible(origins.pop())) if len(origins) == 1 else ""
    where = origin and f' <span class="note origin">({origin})</span>'
    return f"{_sample(message)}{where}"


def _sample(untrusted: str) -> str:
    return f'<samp class="message">{escape(text.one_line(untrusted, _MESSAGE_LENGTH))}</samp>'


def _named(row: Row) -> str:
    """An agent's task tells it from the others of its name."""
    task = text.one_line(row.preview, 48) if row.node.kind == "agent" else ""
    return f"{row.node.name} \u201c{task}\u201d" if task else row.node.name


def _place(row: Row) -> str:
    """Name the agents above a row. The root goes without saying, unless it is the only one."""
    above = [r for r in row.with_ancestors() if r.node.kind == "agent" and not r.is_fold]
    above = [each for each in above if each is not row]
    steps = [_named(each) for each in above if each.parent] or [r.node.name for r in above]
    path = " \u203a ".join(reversed(steps[:_STEPS_IN_A_PATH]))
    return path and f' <span class="note">in {escape(text.visible(path))}:</span>'


def _inside_a_failure(row: Row) -> Row | None:
    return row.parent if row.parent and row.parent.has_failed else None


@dataclass(slots=True)
class _Share:
    """An agent's own part of the spending and the time. By totals, the root is always first."""

    row: Row
    usage: ShownUsage
    seconds: float


def _share_of(row: Row) -> _Share:
    node, below = row.node, list(_sub_agents(row))
    usage = node.usage - text.total_usage(below) if below else node.usage
    own_time = spans.without(spans.at_work(node), (s for sub in below for s in spans.at_work(sub)))
    return _Share(row, usage, spans.length(own_time))


def _sub_agents(row: Row) -> Iterator[ShownNode]:
    for child in row.children:
        if child.node.kind == "agent" and not child.is_fold:
            yield child.node
        else:
            yield from _sub_agents(child)
