"""The form in which a worker sends events to its caller."""

import json
from dataclasses import asdict

import msgspec

from orchestrator._records import events
from orchestrator._records.approvals import ApprovalRequest
from orchestrator._records.events import Event
from orchestrator._records.trace import Node, Usage
from orchestrator._store import logs, traces
from sandbox.embedding import pause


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


def encoded(batch: list[Event]) -> bytes:
    sent = []
    for event in batch:
        pause()
        sent.append(SentEvent.of(event))
    return msgspec.msgpack.encode(sent)


def decoded(batch: bytes) -> list[SentEvent]:
    return msgspec.msgpack.decode(batch, type=list[SentEvent])
