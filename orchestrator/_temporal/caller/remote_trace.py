"""Brings a worker's part of a turn from the store into its caller's trace."""

from typing import TypeAlias

from orchestrator._core.scope import Scope
from orchestrator._records.events import EVENTS
from orchestrator._records.trace import Node
from orchestrator._records.usage import NO_USAGE, Usage
from orchestrator._store.checkpointer import checkpointer_of
from orchestrator._store.traces import merge

_Key: TypeAlias = tuple[str, str, float]


class RemoteTrace:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._notify = scope.run.runtime.listeners.notify_listeners
        self._counted = NO_USAGE
        self._notified: set[_Key] = set()
        self._kept: dict[_Key, Node] = {}
        """The snippets with images that have been counted in the trace's memory."""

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
        scope.node.children, scope.node.omitted = [], 0
        merge(part, into=scope.node)
        # The worker has already charged the ledgers that are shared through the store.
        local = [ledger for ledger in scope.ledgers if ledger.elsewhere is None]
        scope.add_usage(_since(self._counted, part.usage), local)
        self._counted = part.usage
        for child in scope.node.children:
            self._replay(child)
        await scope.run.checkpointer.refresh(scope.ledgers)
        return bool(running)

    async def finish(self) -> None:
        await self.update(final=True)

    def _keep(self, node: Node) -> None:
        """Count a node in the trace's memory. Its images count once, however often it is read."""
        assert self._scope.trace_memory
        earlier = self._kept.get(_key_of(node)) if node.images else None
        if earlier:
            node.images = []
        elif node.images:
            self._kept[_key_of(node)] = node
        self._scope.trace_memory.keep(node)
        if earlier:
            node.images, node.details = earlier.images, earlier.details

    def _replay(self, node: Node) -> None:
        """Send listeners each node's events once, when the node is first seen to have ended."""
        key, (started, ended) = _key_of(node), EVENTS[node.kind]
        if newly_ended := node.status != "running" and key not in self._notified:
            self._notified.add(key)
            self._notify(started(node))
        for child in node.children:
            self._replay(child)
        if newly_ended:
            self._notify(ended(node))


def _key_of(node: Node) -> _Key:
    """Identify a node from one reading of the store to the next."""
    return node.kind, node.name, node.started


def _since(before: Usage, now: Usage) -> Usage:
    return Usage(
        now.requests - before.requests,
        now.input_tokens - before.input_tokens,
        now.output_tokens - before.output_tokens,
        None if now.cost is None else now.cost - (before.cost or 0),
        now.estimated,
    )
