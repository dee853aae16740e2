"""Nodes that begin when their parent, or the whole trace, has no room for more."""

from dataclasses import dataclass

from orchestrator._core.tree.cancellation import Abortable
from orchestrator._limits.tree_limits import TraceMemory
from orchestrator._records.folding import Folding, sorts_in
from orchestrator._records.trace import Node


@dataclass(eq=False, slots=True)
class ExtraNode:
    """It is among its parent's children while it runs, and stays only if something in it fails."""

    node: Node
    position: int
    """How many children its parent had had before it, including those that were folded."""
    folding: Folding
    memory: TraceMemory | None
    background: set[Abortable]
    """The casts and long-lived agents that began in it. They can fail after it has ended."""
    outer: tuple["ExtraNode", ...]
    """The extra nodes above it."""
    size: int = 0
    """The bytes of its subtree that count against the trace's ordinary room."""
    reserved: int = 0
    """The bytes of its subtree that count against the room that is kept for failures."""
    is_settled: bool = False

    def settle(self) -> None:
        """Keep the node or fold it, unless work in it is still going on."""
        if self.is_settled or self.node.ended is None or self.background:
            return
        self.is_settled = True
        sorts = sorts_in(self.node)
        if self.folding.has_room_for(sorts) and self._find_memory(self.folding.is_new(sorts)):
            self.folding.note_kept(sorts)
        else:
            self._fold()

    def _find_memory(self, is_new: bool) -> bool:
        if not (self.memory and self.memory.is_full):
            return True
        if not self.memory.move_to_reserve(self.size, is_new=is_new):
            return False
        for outer in self.outer:
            outer.size -= self.size
            outer.reserved += self.size
        return True

    def _fold(self) -> None:
        parent = self.folding.parent
        # Only a sibling that was folded can have moved it forward, so the search is short.
        del parent.children[
            parent.children.index(self.node, max(self.position - parent.omitted, 0))
        ]
        self.folding.fold(self.node)
        if self.memory:
            self.memory.release(self.size, self.reserved)
        for outer in self.outer:
            outer.size -= self.size
            outer.reserved -= self.reserved
