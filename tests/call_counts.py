"""Counts function calls, which measure work whatever else the machine is doing."""

import sys
from contextlib import contextmanager
from types import SimpleNamespace


@contextmanager
def counting_calls():
    """Count this thread's calls, to Python's functions and to native ones, in `.calls`."""
    counted = SimpleNamespace(calls=0)

    def count(frame, event, argument):
        counted.calls += event in ("call", "c_call")

    sys.setprofile(count)
    try:
        yield counted
    finally:
        sys.setprofile(None)
