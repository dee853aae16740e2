"""Follows the runs that one tree in a notebook shows, at a small and fixed cost for each event."""

from collections import Counter

from orchestrator._display.joining import continues, involves_a_person, joined
from orchestrator._display.states import CALL, WITHDRAWN, has_failed, is_waiting
from orchestrator._records.events import Ended, Event, OutputDelta, Started
from orchestrator._records.trace import NO_USAGE, Node, Usage, lineage

_OUTPUT_KEPT = 20_000
_RUNS_KEPT = 1000
_FAILURES_KEPT = 100


class _Tally:
    """Counts the agents of a tree."""

    def __init__(self) -> None:
        self.agents = Counter[str]()
        """How many are running, waiting, finished, failed and stopped."""
        self.failures: list[Node] = []
        """The first that failed."""
        self.failures_below = Counter[str]()
        """How many have failed below each node, by its id."""

    def add(self, agent: Node) -> None:
        if is_waiting(agent):
            self.agents["waiting"] += 1
        elif has_failed(agent):
            self.agents["failed"] += 1
            if len(self.failures) < _FAILURES_KEPT:
                self.failures.append(agent)
            self.failures_below.update(above.id for above in lineage(agent.parent))
        else:
            self.agents[{"ok": "finished", "running": "running"}.get(agent.status, "stopped")] += 1


class Progress:
    """The state of one turn of a root agent, which gains a part each time that it resumes."""

    def __init__(self) -> None:
        self.roots: list[Node] = []
        self.unfinished = 0
        """How many nodes are running. A cast can still run after its root has ended."""
        self.printed: dict[str, str] = {}
        """The end of what each running snippet has printed, by its call."""
        self._of_events = self.tally = _Tally()
        """Events count each part of a paused agent, so a tree that is joined is counted anew."""
        self._needs_joining = False

    def printed_by(self, snippet: Node) -> str:
        """Give the end of what a running snippet has printed since it began or last resumed."""
        return self.printed.get(_call_of(snippet), "")

    def record(self, event: Event) -> None:
        node = event.node
        self._needs_joining = self._needs_joining or involves_a_person(node)
        if isinstance(event, Started):
            self.unfinished += 1
            self._of_events.agents["running"] += node.kind == "agent"
            if node.parent is None:
                self.roots.append(node)
        elif isinstance(event, Ended):
            self.unfinished -= 1
            self.printed.pop(_call_of(node), None)
            if node.kind == "agent":
                self._of_events.agents["running"] -= 1
                self._of_events.add(node)
        elif isinstance(event, OutputDelta):
            text = self.printed_by(node) + event.text[-_OUTPUT_KEPT:]
            self.printed[_call_of(node)] = text[-_OUTPUT_KEPT:]

    @property
    def may_grow(self) -> bool:
        """Whether another root may yet be added."""
        return any(is_waiting(last) or WITHDRAWN in last.details for last in self.roots[-1:])

    def is_continued_by(self, root: Node) -> bool:
        return continues(root, self.roots[-1])

    def tree(self) -> Node:
        """Return all that there is to show, as one node, and bring the counts in line with it."""
        parts = self._parts()
        if not self._needs_joining:
            return parts[-1]
        root, tally = joined(parts), _Tally()
        for node in root.walk():
            if node.kind == "agent":
                tally.add(node)
        self.tally = tally
        return root

    def _parts(self) -> list[Node]:
        return self.roots[:]


def _call_of(node: Node) -> str:
    return str(node.details.get(CALL, node.id))


class ManyRuns(Progress):
    """The state of any number of separate runs, which are shown as the children of one group."""

    def __init__(self) -> None:
        super().__init__()
        self._left_out: tuple[int, Usage] = (0, NO_USAGE)
        self._ended_runs = 0
        self._paused: set[str] = set()

    def record(self, event: Event) -> None:
        super().record(event)
        node = event.node
        if node.parent is None and isinstance(event, Ended):
            self._ended_runs += 1
            # A loop can make any number of runs, so only the first of its successes are kept.
            succeeded = node.status == "ok" and not self._of_events.failures_below[node.id]
            if is_waiting(node):
                self._paused.add(_call_of(node))
            elif succeeded and self._ended_runs > _RUNS_KEPT and _call_of(node) not in self._paused:
                self.roots.remove(node)
                count, usage = self._left_out
                self._left_out = count + 1, usage + node.usage

    @property
    def may_grow(self) -> bool:
        return True

    def is_continued_by(self, root: Node) -> bool:
        return False

    def _parts(self) -> list[Node]:
        runs, (omitted, usage) = self.roots[:], self._left_out
        first, running = runs[0], self.unfinished > 0
        was_stopped = runs[-1].status == "cancelled"
        group = Node(
            "group",
            "further runs of this cell",
            first.trace_id,
            None,
            first.started,
            ended=None if running else max(run.ended or 0 for run in runs),
            status="running" if running else "cancelled" if was_stopped else "ok",
            usage=sum((run.usage for run in runs), usage),
            children=runs,
            omitted=omitted,
            id=f"{first.id}-group",
        )
        return [group]
