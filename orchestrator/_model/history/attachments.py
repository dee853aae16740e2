"""The images that are attached to the messages of a history, kept within what providers accept."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeGuard

from pydantic_ai import exceptions
from pydantic_ai.messages import BinaryContent, ImageUrl, ModelMessage, ModelRequest

from sandbox import Image
from sandbox.embedding import ImageLimits

_MB = 2**20
# Anthropic takes 5 MB of base64 for an image, and only small images once there are more than 20.
# Google takes 20 MB for a whole request.
LIMITS = ImageLimits(count=20, size=7 * _MB // 2, total_size=12 * _MB)
_AFTER_MAKING_ROOM = ImageLimits(LIMITS.count // 2, LIMITS.size, LIMITS.total_size // 2)
_PREFIX = "shown-"
"""Starts an attachment's identifier, which tells it from the media of a task."""
_TOO_OLD = "[An image was here. It was removed to make room for newer ones.]"
_REFUSED = "[An image was here. It was removed because your provider refused the request.]"
_NOT_ABOUT_CONTENT = (exceptions.ModelAuthenticationError, exceptions.ModelNotFoundError)


def content(images: Sequence[Image], left_out: int) -> list[Any]:
    """Make the items that follow a message's text: these images, and a note on any others."""
    note = (
        f"[You cannot see {left_out:,} of the images. You can be sent {LIMITS.count} at once, "
        f"of {LIMITS.size / _MB:g} MB each and {LIMITS.total_size / _MB:g} MB in all.]"
    )
    return [*map(_attachment, images), *([note] if left_out else [])]


def text_of(content: object) -> str | None:
    """Return the text of a message's content, or `None` if it has media that a user gave."""
    if not isinstance(content, list):
        return None
    rest = [item for item in content if not _is_attachment(item)]
    return "\n".join(rest) if all(isinstance(item, str) for item in rest) else None


def size_in(messages: Sequence[ModelMessage]) -> int:
    return sum(len(item.data) for item in _items_in(messages) if _is_attachment(item))


def with_room_for(new: list[Image], messages: list[ModelMessage]) -> list[ModelMessage]:
    """Remove the oldest attachments, if the new ones would not fit beside them.

    Each removal invalidates the provider's cache of the history, so it makes room for many at once.
    """
    attached = [item for item in _items_in(messages) if _is_attachment(item)]
    images = [Image(item.data, item.media_type) for item in attached] + new
    if not LIMITS.problem(images):
        return messages
    removed: set[int] = set()
    for item in attached:
        if _AFTER_MAKING_ROOM.problem(images[len(removed) :]):
            removed.add(id(item))
    return _replacing(messages, lambda item: id(item) in removed, _TOO_OLD)


def without_images(messages: list[ModelMessage], but: list[Any]) -> list[ModelMessage] | None:
    """Remove all images, also those of tasks, except `but`. Return `None` if there are no more."""

    def is_removed(item: Any) -> bool:
        is_image = isinstance(item, ImageUrl) or (isinstance(item, BinaryContent) and item.is_image)
        return is_image and not any(item is kept for kept in but)

    has_some = any(map(is_removed, _items_in(messages)))
    return _replacing(messages, is_removed, _REFUSED) if has_some else None


def may_have_caused(error: BaseException | None) -> bool:
    """Say whether an image in a request could be why the request failed with this error."""
    if isinstance(error, BaseExceptionGroup):  # from a `FallbackModel`
        return any(map(may_have_caused, error.exceptions))
    # Servers of models without vision answer with all kinds of status.
    if isinstance(error, exceptions.ModelHTTPError) and "image" in str(error.body).lower():
        return True
    is_rejected = isinstance(error, exceptions.ModelRequestRejectedError)
    return is_rejected and not isinstance(error, _NOT_ABOUT_CONTENT)


def _attachment(image: Image) -> BinaryContent:
    identifier = f"{_PREFIX}{zlib.crc32(image.data):08x}"
    return BinaryContent(image.data, media_type=image.media_type, identifier=identifier)


def _is_attachment(item: object) -> TypeGuard[BinaryContent]:
    return isinstance(item, BinaryContent) and item.identifier.startswith(_PREFIX)


def _items_of(part: object) -> list[Any]:
    content = getattr(part, "content", None)
    return content if isinstance(content, list) else []


def _items_in(messages: Sequence[ModelMessage]) -> Iterator[Any]:
    for message in messages:
        for part in message.parts if isinstance(message, ModelRequest) else ():
            yield from _items_of(part)


def _replacing(
    messages: list[ModelMessage], is_removed: Callable[[Any], bool], note: str
) -> list[ModelMessage]:
    """Put a note in place of some items. A message that has none of them stays the same object."""

    def repaired(part: Any) -> Any:
        items = [note if is_removed(item) else item for item in _items_of(part)]
        if not items:
            return part
        is_text = all(isinstance(item, str) for item in items)
        return replace(part, content="\n".join(items) if is_text else items)

    return [
        replace(message, parts=[*map(repaired, message.parts)])
        if isinstance(message, ModelRequest) and any(map(is_removed, _items_in([message])))
        else message
        for message in messages
    ]
