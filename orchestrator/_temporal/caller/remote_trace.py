"""Brings a worker's part of a turn from the store into its caller's trace."""

from orchestrator._core.scope import Scope
from orchestrator._records.events import EVENTS
from orchestrator._records.trace import Node
from orchestrator._records.usage import NO_USAGE, Usage
from orchestrator._store.checkpointer import checkpointer_of
from orchestrator._store.traces import merge


class RemoteTrace:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._tell = scope.run.runtime.notify_listeners
        self._counted = NO_USAGE
        self._told: set[tuple[str, str, float]] = set()

    async def update(self, *, final: bool = False) -> bool:
        """Say whether some of it is still running. With `final`, that counts as cancelled."""
        scope = self._scope
        part = await checkpointer_of(scope.run).stored_tree(scope.id)
        running = [node for node in part.walk() if node.status == "running"]
        for node in running if final else ():
            node.status = "cancelled"
            node.ended = max(each.ended or each.started for each in node.walk())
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

    def _replay(self, node: Node) -> None:
        """Listeners hear of each node once, when it is first seen to have ended."""
        key, (started, ended) = (node.kind, node.name, node.started), EVENTS[node.kind]
        if is_news := node.status != "running" and key not in self._told:
            self._told.add(key)
            self._tell(started(node))
        for child in node.children:
            self._replay(child)
        if is_news:
            self._tell(ended(node))


def _since(before: Usage, now: Usage) -> Usage:
    return Usage(
        now.requests - before.requests,
        now.input_tokens - before.input_tokens,
        now.output_tokens - before.output_tokens,
        None if now.cost is None else now.cost - (before.cost or 0),
        now.estimated,
    )
