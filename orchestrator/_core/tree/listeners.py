"""Tells the host program about events, through its functions or a bounded buffer."""

import logging
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial

import anyio

from orchestrator._records.bounds import MAX_CHARACTERS, MAX_EVENTS
from orchestrator._records.events import (
    ApprovalRequested,
    Delta,
    DeltasDiscarded,
    Ended,
    Event,
    EventsDropped,
    OutputDelta,
    Started,
)
from orchestrator._records.trace import Node

logger = logging.getLogger("orchestrator")
_CHARACTERS_PER_PIECE = 15
"""What it costs to keep a piece of text apart from the others."""


@dataclass
class Listener:
    function: Callable[[Event], object]
    deltas: bool = False
    """Whether it hears all events, and not only the starts and the ends of work."""
    output: bool = False
    """Whether it hears what snippets print. Unlike `deltas`, this changes no model request."""
    is_recording: bool = False
    """Whether it keeps all events for later. Without `deltas`, each reply comes in one piece."""

    def notify(self, event: Event) -> None:
        is_wanted_output = self.output and isinstance(event, OutputDelta)
        if (
            self.deltas
            or self.is_recording
            or is_wanted_output
            or isinstance(event, Started | Ended)
        ):
            try:
                self.function(event)
            except Exception:
                logger.exception("on_event raised; the run goes on")


GLOBAL_LISTENERS: list[Listener] = []
"""These hear the events of every orchestrator. The notebook extension adds one."""

NEXT_CALLS_LISTENER = ContextVar[Listener | None]("listener", default=None)
"""Hears the events of the next call that the host makes in this context. A stream sets it."""


class Listeners:
    """Those who hear an orchestrator's events."""

    def __init__(
        self,
        tracer: Callable[..., object],
        on_event: Listener | None,
        labels: Mapping[str, str] | None = None,
    ) -> None:
        self.labels = dict(labels or {})
        self._create = partial(Listeners, tracer, on_event)
        self.tracer = Listener(partial(tracer, labels=self.labels), deltas=True)
        """Hears only this process's work, and each event in the task that does the work."""
        self._own = [on_event] if on_event else []

    def labelled(self, labels: Mapping[str, str] | None) -> "Listeners":
        """Return the same listeners for one run, whose spans get these labels."""
        return self._create(labels) if labels else self

    def with_(self, of_the_call: list[Listener]) -> list[Listener]:
        """List all who hear the events of one call by the host, apart from the tracer."""
        return self._own + GLOBAL_LISTENERS + of_the_call


@dataclass
class _Text:
    """Deltas of one class and one node, which are joined when they are taken."""

    first: Delta
    pieces: list[str] = field(default_factory=list)


class EventBuffer:
    """Adding never waits. When the buffer is full, it drops events and counts them.

    What is left is still a tree in which each node that starts also ends. It has all that the root
    agent's model writes, whose size the history bounds, and every request for approval.
    """

    def __init__(self) -> None:
        self.root: Node | None = None
        self.is_closed = False
        self._entries: list[Event | _Text] = []
        self._characters = 0
        self._dropped = 0
        self._open_texts: dict[Node, _Text] = {}
        """The latest entry of each node, if more text may be added to that."""
        self._running: set[Node] = set()
        """The nodes whose starts have been kept, until they end."""
        self._changed: anyio.Event | None = None

    def add(self, event: Event) -> None:
        if self.is_closed:  # a cast can outlive its call
            return
        self.root = self.root or event.node
        if not self._has_room_for(event):
            self._dropped += 1
        elif isinstance(event, Delta):
            self._add_text(event)
        else:
            self._add_entry(event)
        self._wake_reader()

    def copy_to(self, other: "EventBuffer") -> None:
        """Have an empty buffer continue from where this one is."""
        other.root, other._running = self.root, set(self._running)
        other._characters, other._dropped = self._characters, self._dropped
        other._entries = [
            _Text(each.first, each.pieces[:]) if isinstance(each, _Text) else each
            for each in self._entries
        ]
        other._wake_reader()

    def close(self) -> None:
        self.is_closed = True
        self._wake_reader()

    async def wait(self) -> None:
        """Wait until there is something to take, or the buffer is closed."""
        if not (self._entries or self._dropped or self.is_closed):
            self._changed = self._changed or anyio.Event()
            await self._changed.wait()

    def take(self) -> list[Event]:
        events = [
            type(entry.first)(entry.first.node, "".join(entry.pieces))
            if isinstance(entry, _Text)
            else entry
            for entry in self._entries
        ]
        if self.root and self._dropped:
            events.append(EventsDropped(self.root, self._dropped))
        self._entries, self._open_texts, self._characters, self._dropped = [], {}, 0, 0
        return events

    def _has_room_for(self, event: Event) -> bool:
        node = event.node
        is_the_roots = node is self.root or (node.kind == "model" and node.parent is self.root)
        if is_the_roots or isinstance(event, ApprovalRequested):
            return True
        is_full = len(self._entries) >= MAX_EVENTS or self._characters >= MAX_CHARACTERS
        if isinstance(event, Started):
            return not is_full and node.parent in self._running
        if isinstance(event, DeltasDiscarded):  # it can come after its node has ended
            return node.parent in self._running
        return node in self._running and not (is_full and isinstance(event, Delta))

    def _add_text(self, delta: Delta) -> None:
        text = self._open_texts.get(delta.node)
        if not (text and type(text.first) is type(delta)):
            text = self._open_texts[delta.node] = _Text(delta)
            self._entries.append(text)
        text.pieces.append(delta.text)
        self._characters += len(delta.text) + _CHARACTERS_PER_PIECE

    def _add_entry(self, event: Event) -> None:
        node = event.node
        self._entries.append(event)
        self._open_texts.pop(node, None)
        if node.parent:  # so that what a snippet prints after a call does not come before that
            self._open_texts.pop(node.parent, None)
        if isinstance(event, Started):
            self._running.add(node)
            self._characters += len(node.input)
        elif isinstance(event, Ended):
            self._running.discard(node)
            self._characters += len(node.result) + len(node.output)

    def _wake_reader(self) -> None:
        if self._changed:
            self._changed.set()
            self._changed = None
