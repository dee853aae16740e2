"""The time that work spent waiting for a limit, which a node keeps in `details["waits"]`."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any


def add_wait(details: dict[str, Any], limit: str, started: float, seconds: float) -> None:
    """Record a wait. All the waits for one limit are added up, so that the list stays short."""
    waits = details.setdefault("waits", [])
    if earlier := next((wait for wait in waits if wait["limit"] == limit), None):
        earlier["seconds"] += seconds
    else:
        waits.append({"limit": limit, "started": started, "seconds": seconds})


@contextmanager
def recording_wait(details: dict[str, Any], limit: str) -> Iterator[None]:
    """Record this block as a wait, however it ends."""
    started, clock = time.time(), time.monotonic()
    try:
        yield
    finally:
        add_wait(details, limit, started, time.monotonic() - clock)


def merge_waits(part: Mapping[str, Any], *, into: dict[str, Any]) -> None:
    """Add the waits that another process recorded. Doing so again only brings them up to date."""
    if "waits" in part:
        both = [*into.get("waits", ()), *part["waits"]]
        into["waits"] = list({(wait["limit"], wait["started"]): wait for wait in both}.values())
