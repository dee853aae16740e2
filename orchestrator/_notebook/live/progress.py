"""Follows the runs that one tree in a notebook shows, at a small and fixed cost for each event."""

from collections import Counter

from orchestrator._display.text import has_failed, is_waiting
from orchestrator._records.events import Ended, Event, OutputDelta, Started
from orchestrator._records.trace import NO_USAGE, Node, Usage, joined

_OUTPUT_KEPT = 20_000
_RUNS_KEPT = 1000
_FAILURES_KEPT = 100


class Progress:
    """The state of one turn of a root agent, which gains a part each time that it resumes."""

    def __init__(self) -> None:
        self.roots: list[Node] = []
        self.unfinished = 0
        """How many nodes are running. A cast can still run after its root has ended."""
        self.agents = Counter[str]()
        """How many agents are running, waiting, finished, failed and stopped."""
        self.failures: list[Node] = []
        """The first agents that failed."""
        self.failures_below = Counter[str]()
        """How many agents have failed below each node, by its id."""
        self.printed: dict[str, str] = {}
        """The end of what each running snippet has printed, by its id."""

    def record(self, event: Event) -> None:
        node = event.node
        if isinstance(event, Started):
            self.unfinished += 1
            self.agents["running"] += node.kind == "agent"
            if node.parent is None:
                self._add_root(node)
        elif isinstance(event, Ended):
            self.unfinished -= 1
            self.printed.pop(node.id, None)
            if node.kind == "agent":
                self._count_ending(node)
        elif isinstance(event, OutputDelta):
            text = self.printed.get(node.id, "") + event.text[-_OUTPUT_KEPT:]
            self.printed[node.id] = text[-_OUTPUT_KEPT:]

    @property
    def may_grow(self) -> bool:
        """Whether another root may yet be added."""
        return any(map(is_waiting, self.roots[-1:]))

    def is_continued_by(self, root: Node) -> bool:
        last = self.roots[-1]
        same_agent = last.details.get("conversation", "") == root.details.get("conversation")
        return is_waiting(last) and same_agent and last.input == root.input

    def tree(self) -> Node:
        """Return all that there is to show, as one node."""
        return joined(self.roots[:])

    def _add_root(self, root: Node) -> None:
        self.roots.append(root)
        self.agents["waiting"] = 0  # each paused agent now starts again

    def _count_ending(self, agent: Node) -> None:
        self.agents["running"] -= 1
        if is_waiting(agent):
            self.agents["waiting"] += 1
        elif has_failed(agent):
            self.agents["failed"] += 1
            if len(self.failures) < _FAILURES_KEPT:
                self.failures.append(agent)
            above = agent.parent
            while above:
                self.failures_below[above.id] += 1
                above = above.parent
        else:
            self.agents["finished" if agent.status == "ok" else "stopped"] += 1


class ManyRuns(Progress):
    """The state of any number of separate runs, which are shown as the children of one group."""

    def __init__(self) -> None:
        super().__init__()
        self._left_out: tuple[int, Usage] = (0, NO_USAGE)
        self._ended_runs = 0

    def record(self, event: Event) -> None:
        super().record(event)
        node = event.node
        if node.parent is None and isinstance(event, Ended):
            self._ended_runs += 1
            # A loop can make any number of runs, so only the first of its successes are kept.
            succeeded = node.status == "ok" and not self.failures_below[node.id]
            if succeeded and self._ended_runs > _RUNS_KEPT:
                self.roots.remove(node)
                count, usage = self._left_out
                self._left_out = count + 1, usage + node.usage

    @property
    def may_grow(self) -> bool:
        return True

    def is_continued_by(self, root: Node) -> bool:
        return False

    def tree(self) -> Node:
        runs, (omitted, usage) = self.roots[:], self._left_out
        first, running = runs[0], self.unfinished > 0
        return Node(
            "group",
            "further runs of this cell",
            first.trace_id,
            None,
            first.started,
            ended=None if running else max(run.ended or 0 for run in runs),
            status="running" if running else "ok",
            usage=sum((run.usage for run in runs), usage),
            children=runs,
            omitted=omitted,
            id=f"{first.id}-group",
        )

    def _add_root(self, root: Node) -> None:
        self.roots.append(root)
