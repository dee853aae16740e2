"""Lets code that both sides share keep to the host's rules on its event loop and its memory."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class Pacer:
    """A guest has its process to itself, so this does nothing. The host has a subclass."""

    def checkpoint(self) -> None:
        """Let other tasks run."""

    def run_native(self, function: Callable[[], T]) -> T:
        """Do long work that cannot yield, and that spends little of its time holding the GIL."""
        return function()

    def reserve(self, size: int) -> None:
        """Count bytes of memory that are about to be allocated."""


UNPACED = Pacer()
