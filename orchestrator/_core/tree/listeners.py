"""Tells the host program's functions about events."""

import logging
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

from orchestrator._records.events import Ended, Event, OutputDelta, Started

logger = logging.getLogger("orchestrator")


@dataclass(frozen=True)
class Listener:
    function: Callable[[Event], object]
    deltas: bool = False
    """Whether it hears all events, and not only the starts and the ends of work."""
    output: bool = False
    """Whether it hears what snippets print. Unlike `deltas`, this changes no model request."""

    def notify(self, event: Event) -> None:
        is_wanted_output = self.output and isinstance(event, OutputDelta)
        if self.deltas or is_wanted_output or isinstance(event, Started | Ended):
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

    def __init__(self, tracer: Callable[[Event], object], on_event: Listener | None) -> None:
        self.tracer = Listener(tracer, deltas=True)
        """Hears only this process's work, and each event in the task that does the work."""
        self._own = [on_event] if on_event else []

    def with_(self, of_the_call: Listener | None) -> list[Listener]:
        """List all who hear the events of one call by the host, apart from the tracer."""
        listeners = self._own + GLOBAL_LISTENERS
        return [*listeners, of_the_call] if of_the_call else listeners
