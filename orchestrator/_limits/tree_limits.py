"""Holds a tree to `max_tree_agents`, and the bytes that the host keeps to `max_tree_memory`."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from orchestrator._records.errors import CancelCall
from orchestrator._records.reason import Reason
from orchestrator._records.trace import Node, omit_media
from sandbox.embedding import MemoryAccount, MemoryRefused, cut

AGENTS = ""

_MB = 2**20
_SHARE_FOR_THE_TRACE = 1 / 4
_BYTES_PER_NODE = 600
_BYTES_PER_RECORD = 400
_TRIMMED_LENGTH = 100
_TRIMMED_ERROR_LENGTH = 400


class TreeMemory(MemoryAccount):
    """The account of one agent, and of all those below it."""

    def refusal(self, size: int) -> MemoryRefused:
        needed, used, limit = (f"{n / _MB:,.1f} MB" for n in (size, self.used, self.limit or 0))
        message = (
            f"This needs about {needed} more of the host's memory, and this run holds {used} of "
            f"max_tree_memory {limit}. Pass less data at a time, or stop the sub-agents that you "
            "have finished with."
        )
        reason = Reason("budget_exceeded", message, "max_tree_memory", self.limit, self.used)
        return MemoryRefused(reason)


def reason_for(error: MemoryRefused) -> Reason:
    reason: Reason = error.args[0]
    return reason


@contextmanager
def cancelling_if_refused() -> Iterator[None]:
    try:
        yield
    except MemoryRefused as error:
        raise CancelCall(reason_for(error)) from None


class TraceMemory:
    """Counts the trace of one turn of a root agent. A trace is only a record, so it is trimmed."""

    def __init__(self, tree: MemoryAccount) -> None:
        self._memory = MemoryAccount(tree)
        self._taken = 0
        share = tree.room * _SHARE_FOR_THE_TRACE
        self._left = share * 7 / 8
        self._for_trimmed_nodes = share * 3 / 16
        self._reserve = share / 8
        """The room that is left for the failures that come once the trace is full."""
        self._for_new_failures = self._reserve / 2

    @property
    def is_full(self) -> bool:
        """Whether there is no room even for a trimmed node."""
        return self._left < _BYTES_PER_NODE

    def keep(self, node: Node, *, whole_output: bool = False) -> int:
        """Count a node that has ended. If there is no room for its texts, cut their middles out.

        With `whole_output`, its output and media are results, and may exceed the trace's share.
        Returns the bytes that `release` must be given if the node is folded.
        """
        of_media = self._keep_media(node, as_results=whole_output) if node.images else 0
        size = _size_of(node)
        tree_is_full = size > self._memory.room * 3 / 4
        if tree_is_full or size > self._left - self._for_trimmed_nodes:
            node.input = cut(node.input, _TRIMMED_LENGTH)
            node.result = cut(node.result, _TRIMMED_ERROR_LENGTH if node.error else _TRIMMED_LENGTH)
            if tree_is_full or not whole_output:
                node.output = cut(node.output, _TRIMMED_LENGTH)
            size = _size_of(node)
        in_share = size - (sys.getsizeof(node.output) if whole_output else 0)
        self._left -= in_share
        with suppress(MemoryRefused):
            self._take(size)
        return in_share + of_media

    def move_to_reserve(self, size: int, *, is_new: bool) -> bool:
        """Count some bytes against the room for failures instead, and say whether they fit there.

        Failures that repeat earlier ones get only half of it, so that they cannot hide a new one.
        """
        fits = size <= self._reserve - (0 if is_new else self._for_new_failures)
        if fits:
            self._reserve -= size
            self._left += size
        return fits

    def release(self, size: int, reserved: int) -> None:
        """Stop counting the nodes that have been folded. `reserved` bytes were in the reserve."""
        self._left += size
        self._reserve += reserved
        self._take(-min(size + reserved, self._taken))

    def _take(self, size: int) -> None:
        self._memory.take(size)
        self._taken += size

    def _keep_media(self, node: Node, *, as_results: bool) -> int:
        kept = []
        for each in node.images:
            size = len(each.data)
            in_share = as_results or size <= self._left - self._for_trimmed_nodes
            if in_share and size <= self._memory.room * 3 / 4:
                with suppress(MemoryRefused):
                    self._take(size)
                    self._left -= 0 if as_results else size
                    kept.append(each)
        omit_media(node, len(node.images) - len(kept))
        node.images = kept
        return 0 if as_results else sum(len(each.data) for each in kept)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        """After the turn, the trace is the host program's. A cast that goes on still adds to it."""
        self._memory.give_back()
        self._memory, self._taken = MemoryAccount(), 0


def _size_of(node: Node) -> int:
    texts = (node.input, node.result, node.output, *node.details.get("assigned", ()))
    records = len(node.omitted_failures) + ("raised" in node.details)
    return _BYTES_PER_NODE + _BYTES_PER_RECORD * records + sum(map(sys.getsizeof, texts))


class TurnCounter:
    """Counts the sub-agents and the limited tools' calls of one turn of a root agent, at any depth.

    A count's key is a tool's name, or `AGENTS`.
    """

    def __init__(self, turn_id: str = "", root_id: str = "") -> None:
        self.turn_id = turn_id
        self.root_id = root_id
        self.counts = Counter[str]()
        self.record: Callable[[], None] = lambda: None
        """Notes the root agent's turn, which holds the counts, for the next save."""

    async def admit_agent(self, allowed: int | None) -> None:
        if not await self._take(AGENTS, allowed):
            started = self.counts[AGENTS]
            message = (
                f"This run has started {started:,} agents, of max_tree_agents {allowed}. "
                "Carry on with what you have."
            )
            raise CancelCall(
                Reason("budget_exceeded", message, "max_tree_agents", allowed, started)
            )

    async def admit_call(self, tool: str, allowed: int) -> None:
        if not await self._take(tool, allowed):
            raise self._refusal(tool, allowed)
        self.record()

    def check_call(self, tool: str, allowed: int) -> None:
        """Refuse a call that is already known to be one too many, without counting it."""
        if self.counts[tool] >= allowed:
            raise self._refusal(tool, allowed)

    def release(self, key: str) -> None:
        """Take back the count of an agent or a call that did not start after all."""
        self.counts[key] -= 1

    async def _take(self, key: str, allowed: int | None) -> bool:
        """Count one more, unless that would be too many."""
        if allowed is not None and self.counts[key] >= allowed:
            return False
        self.counts[key] += 1
        return True

    def _refusal(self, tool: str, allowed: int) -> CancelCall:
        message = (
            f"This call was not made: {tool} may run only {allowed:,} times for one task "
            "(max_calls), and those are used up. Do not call it again."
        )
        used = self.counts[tool]
        return CancelCall(Reason("budget_exceeded", message, "max_calls", allowed, used))
