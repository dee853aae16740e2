"""How far a run has got with its calls. It outlives a suspension, and a replay makes it again."""

from dataclasses import dataclass
from typing import Any

from sandbox._host.base.memory import MemoryAccount, MemoryRefused
from sandbox._host.functions.calls import CallFailed
from sandbox._host.values.images import Image, ImageLimits, image_in
from sandbox._wire.messages import Answer, Interface, Wait

_NOT_AN_IMAGE = (
    "show takes one image: the bytes of a PNG, JPEG, GIF or WebP file, an image that a function "
    "gave, or in Python a matplotlib figure or a PIL image. Use print for anything else."
)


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


class RunProgress:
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


class ShownImages:
    """Answers the calls to `show` during one run."""

    def __init__(self, memory: MemoryAccount, images: list[Image]) -> None:
        self._memory = memory
        self._images = images

    def show(self, args: object, kwargs: object) -> None:
        """Add an image. With the keyword `if_new`, one that has been shown already is skipped."""
        if not (isinstance(args, list) and len(args) == 1 and (image := image_in(args[0]))):
            raise CallFailed(TypeError(_NOT_AN_IMAGE))
        if kwargs == {"if_new": True} and image in self._images:
            return
        if problem := ImageLimits().problem([*self._images, image]):
            raise CallFailed(ValueError(f"this snippet cannot show the image: {problem}"))
        try:
            self._memory.take(len(image.data))
        except MemoryRefused as error:
            raise CallFailed(error) from None
        self._images.append(image)
