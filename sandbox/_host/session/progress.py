"""How far a run has got with its calls. It outlives a suspension, and a replay makes it again."""

from collections import deque
from dataclasses import dataclass
from typing import Any

from sandbox._host.base.errors import violation
from sandbox._host.base.memory import MemoryAccount, MemoryRefused
from sandbox._host.functions.calls import CallFailed
from sandbox._host.values.images import Image, ImageLimits, media_in
from sandbox._wire.messages import Answer, Interface, Wait

_NOT_AN_IMAGE = (
    "show takes one image, PDF, recording or video: the bytes of a file such as a PNG, JPEG, GIF, "
    "WebP, WAV, MP3 or MP4, one that a function gave, or in Python a matplotlib figure or a PIL "
    "image. Use print for anything else."
)


@dataclass(eq=False, slots=True)
class OpenCall:
    """A call whose answer the snippet has not been given."""

    number: int
    ticket: int
    """Which `Start` of the run it is, or 0 if the snippet is blocked on it."""
    memory: MemoryAccount
    """Counts its arguments at first, and its answer afterwards."""
    name: str = ""
    args: Any = None
    kwargs: Any = None
    again: bool = False
    answer: Answer | None = None


class RunProgress:
    # These defaults are on the class, so that a run with no calls pays nothing for them.
    calls = 0
    started = 0
    """How many of the calls came as `Start`. Once one has, all the later ones must."""
    blocking: OpenCall | None = None
    """The call that the guest is blocked on."""
    wait: Wait | None = None
    """The `Wait` that the guest is blocked on."""
    ending: OpenCall | None = None
    """The call that ended the snippet, if the log has it and the handler has yet to hear of it."""
    images_reported = 0
    suspended_at: float | None = None

    def __init__(self, interface: Interface, at_once: int) -> None:
        self.interface = interface
        self.at_once = at_once
        self.open: dict[int, OpenCall] = {}
        """The open calls by their numbers, in the order they began."""
        self.answered: deque[OpenCall] = deque()
        """Those that came as `Start` and have their answers, in the order they got them."""
        self.images: list[Image] = []

    def begin(self, is_started: bool, memory: MemoryAccount) -> OpenCall:
        """Open the next call. It takes over what `memory` has counted for its message."""
        self.calls += 1
        self.started += is_started
        own = memory.move_to(MemoryAccount(memory))
        call = self.open[self.calls] = OpenCall(self.calls, self.started, own)
        if len(self.open) > self.at_once:
            raise violation("more calls at once than it may")
        if not is_started:
            if self.started:
                raise violation("a message out of turn")
            self.blocking = call
        return call

    def with_ticket(self, ticket: int) -> OpenCall:
        if not (call := self.open.get(self.calls - self.started + ticket)):
            raise violation("a message out of turn")
        return call

    def set_answer(self, call: OpenCall, answer: Answer | None) -> None:
        """Keep an answer until the guest asks for it, unless the call has been given up."""
        if answer and call.number in self.open:
            call.answer = answer
            if call.ticket:
                self.answered.append(call)

    def close(self, call: OpenCall) -> MemoryAccount:
        """Forget a call that is delivered or given up. Return its account, to be given back."""
        del self.open[call.number]
        if not call.ticket:
            self.blocking = None
        elif call.answer:
            self.answered.remove(call)
        return call.memory

    def release(self) -> None:
        for call in self.open.values():
            call.memory.give_back()

    def show(self, call: OpenCall, memory: MemoryAccount) -> None:
        """Answer a call to `show`. With `if_new`, an image that has been shown is skipped."""
        args = call.args
        if not (isinstance(args, list) and len(args) == 1 and (image := media_in(args[0]))):
            raise CallFailed(TypeError(_NOT_AN_IMAGE))
        if call.kwargs == {"if_new": True} and image in self.images:
            return
        if problem := ImageLimits().problem([*self.images, image]):
            what = "image" if image.is_image else "file"
            raise CallFailed(ValueError(f"this snippet cannot show the {what}: {problem}"))
        try:
            memory.take(len(image.data))
        except MemoryRefused as error:
            raise CallFailed(error) from None
        self.images.append(image)

    def take_images(self) -> list[Image]:
        """Return the images that have not been reported."""
        images, self.images_reported = self.images[self.images_reported :], len(self.images)
        return images
