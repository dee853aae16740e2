"""Brings a worker's part of a turn into its caller's trace: as it happens, and from the store."""

import time
from dataclasses import fields

from orchestrator._core.tree.scope import Scope
from orchestrator._records.events import EVENTS, DeltasDiscarded, Ended, Started
from orchestrator._records.trace import INTERRUPTED, NO_USAGE, Node
from orchestrator._store.checkpointer import checkpointer_of
from orchestrator._store.traces import merge
from orchestrator._temporal.sent_events import SentEvent

_PLACE = ("parent", "children")
_STATE = [field.name for field in fields(Node) if field.name not in _PLACE]
_MAX_FOLLOWED = 10_000


class RemoteTrace:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._counted = NO_USAGE
        self._followed: dict[str, Node] = {}
        """The nodes that events have told of, by id. They become part of the final trace."""
        self._top_id = ""
        """The id of the worker's node for this turn, which is the scope's own node here."""
        self._started: set[str] = set()
        self._ended: set[str] = set()
        """With `_started`, the ids of the nodes that the listeners have heard about."""
        self._kept: dict[str, Node] = {}
        """The snippets with images that have been counted in the trace's memory."""

    def follow(self, sent: SentEvent) -> None:
        """Apply one of the worker's events to the trace, and pass it on to the listeners."""
        if not (kind := sent.event_class):
            return
        if not issubclass(kind, Started | Ended):
            if node := self._node(sent.node):
                self._scope.emit(sent.about(node))
        elif sent.parent is None:
            if sent.node != self._top_id:
                self._end_what_a_dead_worker_left()
                self._top_id = sent.node
        elif issubclass(kind, Started) and (parent := self._node(sent.parent)):
            node = self._followed[sent.node] = sent.as_node()
            node.parent = parent
            if len(self._followed) <= _MAX_FOLLOWED:
                parent.children.append(node)
            self._announce_start(node)
        elif node := self._followed.get(sent.node):
            _copy_state(sent.as_node(), to=node)
            self._announce_end(node)
            if len(self._followed) > _MAX_FOLLOWED:
                del self._followed[node.id]

    async def update(self, *, final: bool = False) -> bool:
        """Read the worker's nodes from the store, and return whether any was still running.

        With `final`, the nodes that are still running are marked as cancelled.
        """
        scope = self._scope
        part = await checkpointer_of(scope.run).stored_tree(scope.id)
        running = [node for node in part.walk() if node.status == "running"]
        for node in running if final else ():
            node.status = "cancelled"
            node.ended = max(each.ended or each.started for each in node.walk())
        for node in part.walk():
            self._keep(node)
        self._adopt_children(part)
        scope.node.children, scope.node.omitted, scope.node.omitted_failures = [], 0, []
        merge(part, into=scope.node)
        # The worker has already charged the ledgers that are shared through the store.
        local = [ledger for ledger in scope.ledgers if ledger.elsewhere is None]
        scope.add_usage(part.usage - self._counted, local)
        self._counted = part.usage
        for child in scope.node.children:
            self._replay(child)
        await scope.run.checkpointer.refresh(scope.ledgers)
        return bool(running)

    async def finish(self) -> None:
        await self.update(final=True)
        self._end_what_a_dead_worker_left()

    def _node(self, id: str) -> Node | None:
        return self._scope.node if id == self._top_id else self._followed.get(id)

    def _end_what_a_dead_worker_left(self) -> None:
        for node in reversed(self._followed.values()):
            if node.id not in self._ended:
                node.fail(INTERRUPTED, "Its process died before it had finished.")
                node.ended = time.time()
                if node.kind == "model":
                    self._scope.emit(DeltasDiscarded(node))
                self._announce_end(node)

    def _adopt_children(self, stored: Node) -> None:
        """Put the nodes that the listeners already hold in the places of their stored copies."""
        for position, child in enumerate(stored.children):
            if known := self._followed.get(child.id):
                _copy_state(child, to=known)
                known.children, stored.children[position] = child.children, known
            stored.children[position].parent = stored
            self._adopt_children(stored.children[position])

    def _keep(self, node: Node) -> None:
        """Count a node in the trace's memory. Its images count once, however often it is read."""
        earlier = self._kept.get(node.id) if node.images else None
        if earlier:
            node.images = []
        elif node.images:
            self._kept[node.id] = node
        self._scope.count_in_trace(node)
        if earlier:
            node.images, node.details = earlier.images, earlier.details

    def _replay(self, node: Node) -> None:
        """Send the listeners those events of an ended node that did not come as they happened."""
        if node.status != "running":
            self._announce_start(node)
        for child in node.children:
            self._replay(child)
        if node.status != "running":
            self._announce_end(node)

    def _announce_start(self, node: Node) -> None:
        if node.id not in self._started:
            self._started.add(node.id)
            self._scope.emit(EVENTS[node.kind][0](node))

    def _announce_end(self, node: Node) -> None:
        if node.id not in self._ended:
            self._ended.add(node.id)
            self._scope.emit(EVENTS[node.kind][1](node))


def _copy_state(node: Node, *, to: Node) -> None:
    for name in _STATE:
        setattr(to, name, getattr(node, name))
