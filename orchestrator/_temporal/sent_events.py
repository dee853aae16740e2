"""Passes the events of a queued call from its worker to its caller, through the store."""

import itertools
import json
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import asdict
from functools import partial

import anyio
import anyio.lowlevel
import msgspec

from orchestrator._core.tree.cancellation import Spawn
from orchestrator._core.tree.listeners import EventBuffer, Listener
from orchestrator._core.tree.scope import HostCall
from orchestrator._records import events
from orchestrator._records.approvals import ApprovalRequest
from orchestrator._records.errors import StoreError
from orchestrator._records.events import Event
from orchestrator._records.trace import Node, Usage
from orchestrator._store import calls, logs, traces
from orchestrator._store.database import Database
from orchestrator._temporal.client import SECONDS_TO_STOP
from orchestrator._temporal.messages import CallerInfo
from sandbox.embedding import task_group

_SECONDS_BETWEEN_BATCHES = 0.05
_BATCH_SIZE = 500_000
"""A batch ends at about this many characters, since it is encoded and handed out in one piece."""
_SIZE_OF_AN_EVENT = 200


class SentEvent(msgspec.Struct, array_like=True):
    kind: str
    """The name of the event's class."""
    node: str
    parent: str | None
    state: str = ""
    """For a start or an end, the node's other fields as JSON."""
    text: str = ""
    count: int = 0
    request: bytes = b""

    @classmethod
    def of(cls, event: Event) -> "SentEvent":
        node = event.node
        sent = cls(type(event).__name__, node.id, node.parent.id if node.parent else None)
        if isinstance(event, events.Started | events.Ended):
            sent.state = _state_of(node, has_ended=isinstance(event, events.Ended))
        elif isinstance(event, events.Delta):
            sent.text = event.text
        elif isinstance(event, events.EventsDropped):
            sent.count = event.count
        elif isinstance(event, events.ApprovalRequested):
            sent.request = logs.encoded([event.request])
        return sent

    @property
    def event_class(self) -> type[Event] | None:
        """This is `None` for an event of a later release."""
        return getattr(events, self.kind, None)

    def as_node(self) -> Node:
        fields = json.loads(self.state)
        usage = Usage(**fields.pop("usage", {}))
        return traces.node_with(fields, id=self.node, usage=usage)

    def about(self, node: Node) -> Event:
        kind = self.event_class
        assert kind
        if issubclass(kind, events.Delta):
            return kind(node, self.text)
        if issubclass(kind, events.EventsDropped):
            return kind(node, self.count)
        if issubclass(kind, events.ApprovalRequested):
            request: ApprovalRequest = logs.decoded(self.request)[0]
            return kind(node, request)
        return kind(node)


def _state_of(node: Node, *, has_ended: bool) -> str:
    """A start is sent a moment after it happened, and must not show the node's end."""
    fields = traces.content_of(node) | {"started": node.started}
    if has_ended:
        fields |= {"ended": node.ended, "status": node.status, "usage": asdict(node.usage)}
    else:
        fields |= {"error": None, "result": "", "output": "", "images": []}
    return json.dumps(fields, default=repr)


def _batches(taken: list[Event]) -> Iterator[bytes]:
    batch, size = list[SentEvent](), 0
    for number, event in enumerate(taken, 1):
        batch.append(sent := SentEvent.of(event))
        size += _SIZE_OF_AN_EVENT + len(sent.state) + len(sent.text) + len(sent.request)
        if size >= _BATCH_SIZE or number == len(taken):
            yield msgspec.msgpack.encode(batch)
            batch, size = [], 0


@asynccontextmanager
async def sending_events(
    database: Database, call: HostCall, caller: CallerInfo | None, take: int
) -> AsyncIterator[None]:
    """If the caller listens, send it the events of this block. The last are sent before it ends."""
    if not (caller and caller.listens):
        yield
        return
    buffer, has_ended = EventBuffer(), anyio.Event()
    call.listeners.append(Listener(buffer.add, caller.wants_deltas))
    sending, positions = anyio.CancelScope(shield=True), itertools.count()

    async def send() -> None:
        with sending:
            while True:
                await buffer.wait()
                is_last = buffer.is_closed
                for batch in _batches(buffer.take()):
                    add = partial(calls.add_events, call=call.id, take=take, batch=batch)
                    with suppress(StoreError):  # the turn's next save finds the failure too
                        await database.write(partial(add, position=next(positions)))
                if is_last:
                    return
                with anyio.move_on_after(_SECONDS_BETWEEN_BATCHES):
                    await has_ended.wait()

    async with task_group() as tasks:
        tasks.start_soon(send)
        try:
            yield
        finally:
            buffer.close()
            has_ended.set()
            sending.deadline = anyio.current_time() + SECONDS_TO_STOP


class EventReceiver:
    """Reads the events that workers send, for all of an orchestrator's queued calls at once."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._handlers: dict[str, Callable[[SentEvent], None]] = {}
        self._is_polling = False
        self._in_order = anyio.Lock(fast_acquire=True)

    @contextmanager
    def receiving(
        self, spawn: Spawn, call: str, handle: Callable[[SentEvent], None]
    ) -> Iterator[None]:
        """During this block, give `handle` the events of a call as they come."""
        self._handlers[call] = handle
        if not self._is_polling:
            self._is_polling = True
            spawn(self._poll)
        try:
            yield
        finally:
            del self._handlers[call]

    async def deliver(self, call_ids: Collection[str]) -> None:
        """Hand out the events that have come for these calls."""
        async with self._in_order:
            # A write would take the database's lock, so a read first sees if there is anything.
            if found := await self._database.read(lambda tx: calls.with_events(tx, call_ids)):
                batches = await self._database.write(lambda tx: calls.take_events(tx, found))
                for call, batch in batches:
                    for event in msgspec.msgpack.decode(batch, type=list[SentEvent]):
                        if handle := self._handlers.get(call):
                            handle(event)
                    await anyio.lowlevel.cancel_shielded_checkpoint()

    async def _poll(self) -> None:
        try:
            while self._handlers:
                with suppress(StoreError):  # each call finds the failure by itself
                    await self.deliver(list(self._handlers))
                await anyio.sleep(_SECONDS_BETWEEN_BATCHES)
        finally:
            self._is_polling = False
