"""The media that are attached to the messages of a history, kept within what providers accept."""

import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeGuard

from pydantic_ai import exceptions
from pydantic_ai.messages import BinaryContent, ImageUrl, ModelMessage, ModelRequest
from pydantic_ai.models import Model

from orchestrator._model.pydantic_ai_internals import unsupported_file_input
from sandbox import Media
from sandbox.embedding import ImageLimits

_MB = 2**20
# Anthropic takes 5 MB of base64 for an image, and only small images once there are more than 20.
# Google takes 20 MB for a whole request.
LIMITS = ImageLimits(count=20, size=7 * _MB // 2, total_size=12 * _MB)
_AFTER_MAKING_ROOM = ImageLimits(LIMITS.count // 2, LIMITS.size, LIMITS.total_size // 2)
_PREFIX = "shown-"
"""Starts an attachment's identifier, which tells it from the media of a task."""
_TOO_OLD = "[{} was here. It was removed to make room for newer ones.]"
_REFUSED = "[{} was here. It was removed because your provider refused the request.]"
UNREADABLE = "[{} was here. It was not sent, because you cannot read that kind of file.]"
_ABOUT_MEDIA = re.compile("image|audio|video|pdf|document|media.?type|content type", re.IGNORECASE)
_NOT_ABOUT_CONTENT = (exceptions.ModelAuthenticationError, exceptions.ModelNotFoundError)


def content(sent: Sequence[Media], shown: Sequence[Media]) -> list[Any]:
    """Make the items that follow a message's text: the media sent, and a note on any others."""
    left_out = len(shown) - len(sent)
    what = "images" if all(each.is_image for each in shown) else "media files"
    note = (
        f"[You cannot see {left_out:,} of the {what}. You can be sent {LIMITS.count} at once, "
        f"of {LIMITS.size / _MB:g} MB each and {LIMITS.total_size / _MB:g} MB in all.]"
    )
    return [*map(_attachment, sent), *([note] if left_out else [])]


def text_of(content: object) -> str | None:
    """Return the text of a message's content, or `None` if it has media that a user gave."""
    if not isinstance(content, list):
        return None
    rest = [item for item in content if not _is_attachment(item)]
    return "\n".join(rest) if all(isinstance(item, str) for item in rest) else None


def size_in(messages: Sequence[ModelMessage]) -> int:
    return sum(len(item.data) for item in _items_in(messages) if _is_attachment(item))


def with_room_for(new: list[Media], messages: list[ModelMessage]) -> list[ModelMessage]:
    """Remove the oldest attachments, if the new ones would not fit beside them.

    Each removal invalidates the provider's cache of the history, so it makes room for many at once.
    """
    attached = [item for item in _items_in(messages) if _is_attachment(item)]
    media = [Media(item.data, item.media_type) for item in attached] + new
    if not LIMITS.problem(media):
        return messages
    removed: set[int] = set()
    for item in attached:
        if _AFTER_MAKING_ROOM.problem(media[len(removed) :]):
            removed.add(id(item))
    return _replacing(messages, lambda item: id(item) in removed, _TOO_OLD)


def readable_by(model: Model, messages: list[ModelMessage]) -> list[ModelMessage]:
    """Put a note in place of each attachment that a model's profile says it cannot take.

    pydantic-ai does this for a tool's result. In a task or a text reply, the request would fail.
    """

    def is_unreadable(item: Any) -> bool:
        return _is_attachment(item) and unsupported_file_input(item, model.profile) is not None

    return _replacing(messages, is_unreadable, UNREADABLE)


def with_less_media(messages: list[ModelMessage], but: list[Any]) -> list[ModelMessage] | None:
    """Remove what a provider has most probably refused. Return `None` if there is no more.

    That is the attachments which are not images. Without any, it is all images except `but`.
    """

    def is_other(item: Any) -> bool:
        return _is_attachment(item) and not item.is_image

    if any(map(is_other, _items_in(messages))):
        return _replacing(messages, is_other, _REFUSED)

    def is_removed(item: Any) -> bool:
        is_image = isinstance(item, ImageUrl) or (isinstance(item, BinaryContent) and item.is_image)
        return is_image and not any(item is kept for kept in but)

    has_some = any(map(is_removed, _items_in(messages)))
    return _replacing(messages, is_removed, _REFUSED) if has_some else None


def may_have_caused(error: BaseException | None) -> bool:
    """Say whether the media in a request could be why the request failed with this error."""
    if isinstance(error, BaseExceptionGroup):  # from a `FallbackModel`
        return any(map(may_have_caused, error.exceptions))
    # Servers of models without vision answer with all kinds of status.
    if isinstance(error, exceptions.ModelHTTPError) and _ABOUT_MEDIA.search(str(error.body)):
        return True
    # An adapter refuses a format that it has no name for, before it sends anything.
    if isinstance(error, exceptions.UserError | ValueError) and _ABOUT_MEDIA.search(str(error)):
        return True
    is_rejected = isinstance(error, exceptions.ModelRequestRejectedError)
    return is_rejected and not isinstance(error, _NOT_ABOUT_CONTENT)


def _attachment(media: Media) -> BinaryContent:
    identifier = f"{_PREFIX}{zlib.crc32(media.data):08x}"
    return BinaryContent(media.data, media_type=media.media_type, identifier=identifier)


def _is_attachment(item: object) -> TypeGuard[BinaryContent]:
    return isinstance(item, BinaryContent) and item.identifier.startswith(_PREFIX)


def _called(item: BinaryContent | ImageUrl) -> str:
    is_image = isinstance(item, ImageUrl) or item.is_image
    return "An image" if is_image else f"A file ({item.media_type})"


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
        items = [
            note.format(_called(item)) if is_removed(item) else item for item in _items_of(part)
        ]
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
