"""How far a run has got with its calls. It outlives a suspension, and a replay makes it again."""

from dataclasses import dataclass
from typing import Any

from sandbox._host.images import Image
from sandbox._host.memory import MemoryAccount
from sandbox._wire.messages import Answer, Interface, Wait


@dataclass(eq=False, slots=True)
class OpenCall:
    """A call whose answer the snippet has not been given."""

    number: int
    name: str
    args: Any
    kwargs: Any
    memory: MemoryAccount
    """Counts its arguments at first, and its answer afterwards."""
    ticket: int = 0
    """Which `Start` of the run it is, or 0 if the snippet is blocked on it."""
    answer: Answer | None = None
    again: bool = False


class Progress:
    # These defaults are on the class, so that a run with no calls pays nothing for them.
    calls = 0
    started = 0
    """How many of the calls came as `Start`."""
    open: tuple[OpenCall, ...] = ()
    """While the run is stopped, its open calls. Those with answers are in the order they ended."""
    ending: OpenCall | None = None
    """The call that ended the snippet, if the log has it and the handler has yet to hear of it."""
    wait: Wait | None = None
    """While the run is stopped, the request that the guest is blocked on."""
    images_reported = 0
    suspended_at: float | None = None

    def __init__(self, interface: Interface, at_once: int) -> None:
        self.interface = interface
        self.at_once = at_once
        self.images: list[Image] = []

    def take_images(self) -> list[Image]:
        """Return the images that have not been reported."""
        images, self.images_reported = self.images[self.images_reported :], len(self.images)
        return images

    def release(self) -> None:
        for call in (*self.open, self.ending):
            if call:
                call.memory.give_back()
