"""Brings a worker's part of a turn from the store into its caller's trace."""

from collections.abc import Callable

from orchestrator._definitions.events import EVENTS, Event
from orchestrator._definitions.trace import Node
from orchestrator._definitions.usage import NOTHING, Usage
from orchestrator._delegating.frame import Frame
from orchestrator._store.journal import StoreJournal
from orchestrator._store.traces import merge


class Graft:
    def __init__(
        self, frame: Frame, journal: StoreJournal, tell: Callable[[Event], object]
    ) -> None:
        self._frame = frame
        self._journal = journal
        self._tell = tell
        self._counted = NOTHING
        self._told: set[tuple[str, str, float]] = set()

    async def update(self, *, final: bool = False) -> bool:
        """Say whether some of it is still running. With `final`, that counts as cancelled."""
        frame = self._frame
        part = await self._journal.trace(frame.id)
        running = [node for node in part.walk() if node.status == "running"]
        for node in running if final else ():
            node.status = "cancelled"
            node.ended = max(each.ended or each.started for each in node.walk())
        frame.node.children, frame.node.omitted = [], 0
        merge(part, into=frame.node)
        frame.absorb(_since(self._counted, part.usage))
        self._counted = part.usage
        for child in frame.node.children:
            self._replay(child)
        await frame.refresh(frame.ledgers)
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
