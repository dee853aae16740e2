"""Tells the host program's functions about events."""

import logging
from collections.abc import Callable
from typing import TypeAlias

from orchestrator._records.events import Event

Listener: TypeAlias = Callable[[Event], object]

GLOBAL_LISTENERS: list[Listener] = []
"""These hear the events of every orchestrator. The notebook extension adds one."""

logger = logging.getLogger("orchestrator")


class Listeners:
    """Those who hear an orchestrator's events.

    `tracer` hears only the events of this process, each in the task that does the work.
    """

    def __init__(self, tracer: Listener, on_event: Listener | None) -> None:
        self._tracer = tracer
        self._listeners = [on_event] if on_event else []

    def emit(self, event: Event) -> None:
        self.notify_listeners(event, self._tracer)

    def emit_to_tracer(self, event: Event) -> None:
        _notify(event, self._tracer)

    def notify_listeners(self, event: Event, *others: Listener) -> None:
        _notify(event, *others, *self._listeners, *GLOBAL_LISTENERS)


def _notify(event: Event, *listeners: Listener) -> None:
    for listener in listeners:
        try:
            listener(event)
        except Exception:
            logger.exception("on_event raised; the run goes on")
