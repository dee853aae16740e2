"""Recognizes images, documents, recordings and videos in plain data, and bounds them.

The bytes are hostile, so the host reads only the signature at their start.
"""

import binascii
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from sandbox._host.values.signatures import media_type_of
from sandbox._wire import bounds
from sandbox._wire.bounds import MB
from sandbox._wire.pacing import pause
from sandbox._wire.text import text_in

_TYPE_FIELDS = ("media_type", "mime_type", "mimeType")
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_CHARACTERS_AT_ONCE = 2**17


@dataclass(frozen=True, repr=False)
class Media:
    """An image, a document, a recording or a video that a snippet showed.

    result = await box.run("plt.plot([1, 4, 9]); plt.show()")
    Path("chart.png").write_bytes(result.images[0].data)
    """

    data: bytes
    """The bytes of its file. They come from a snippet, and only their signature was checked."""
    media_type: str
    """Such as `application/pdf`. An image's is `image/png`, `/jpeg`, `/gif` or `/webp`."""

    @property
    def is_image(self) -> bool:
        """Whether it is an image, and not a document, a recording or a video."""
        return self.media_type.startswith("image/")

    def __repr__(self) -> str:
        return f"<{self.media_type}, {len(self.data):,} bytes>"


Image = Media


@dataclass(frozen=True)
class ImageLimits:
    """Limits on a group of images and other media. The defaults are those of one snippet."""

    count: int = bounds.IMAGES
    """How many there may be."""
    size: int = bounds.IMAGE_SIZE
    """The most bytes that one may have."""
    total_size: int = bounds.IMAGES_SIZE
    """The most bytes that they may have together."""

    def problem(self, images: Sequence[Media]) -> str | None:
        """Say which limit these `images` are past, or return `None` if they fit."""
        sizes = [len(image.data) for image in images]
        what = "images" if all(each.is_image for each in images) else "images and other media"
        if len(sizes) > self.count:
            return f"the limit is {self.count} {what}"
        if (largest := max(sizes, default=0)) > self.size:
            return f"it has {largest:,} bytes, and the limit is {self.size / MB:g} MB"
        if sum(sizes) > self.total_size:
            return f"the limit is {self.total_size / MB:g} MB of {what} in all"
        return None

    def select(self, images: Iterable[Media]) -> list[Media]:
        """Go through `images` in order, and return each that fits with those taken before it."""
        taken: list[Media] = []
        for image in images:
            if len(taken) < self.count and not self.problem([*taken, image]):
                taken.append(image)
        return taken


def split_images(data: Any) -> tuple[Any, list[Media]]:
    """Take the images and other media out of plain data. Call it through `in_slices`.

    Each is the bytes of an image, a PDF, a recording or a video, or a map that has those bytes or
    their base64 beside a media type, as MCP's blocks and pydantic-ai's `BinaryContent` do.

    Args:
        data: Plain data, which is not changed. Up to 10,000 of its elements are searched.

    Returns:
        The data with a short description in place of each one's bytes, and the media in order.
    """
    search = _Search()
    rest = search.without_media(data)
    return rest if search.has_changed else data, search.media


class _Search:
    def __init__(self) -> None:
        self.media: list[Media] = []
        self.has_changed = False
        self._elements_left = bounds.ELEMENTS_SEARCHED_FOR_IMAGES

    def without_media(self, value: Any) -> Any:
        if media := _from_file(value):
            return self._taken(media)
        if not isinstance(value, list | dict) or len(value) > self._elements_left:
            return value
        self._elements_left -= len(value)
        if isinstance(value, list):
            return [self.without_media(item) for item in value]
        key = _data_key(value)
        return {
            name: self._file_in(value) if key and name == key else self.without_media(item)
            for name, item in value.items()
        }

    def _file_in(self, record: dict[Any, Any]) -> Any:
        """Return what a model reads in place of the data of a record that has a media type."""
        if media := _from_record(record):
            return self._taken(media)
        given = record[_data_key(record)]
        # A model can make nothing of base64, so any other file is given as its text, or described.
        if _is_always_base64(record) and isinstance(given, str):
            with suppress(ValueError):
                data, self.has_changed = b"".join(_decoded_pieces(given)), True
                return text_in(data) or f"<{len(data):,} bytes of a kind that you cannot be sent>"
        return self.without_media(given)

    def _taken(self, media: Media) -> str:
        self.media.append(media)
        self.has_changed = True
        return repr(media)


def media_in(value: Any) -> Media | None:
    """Return the media that a value is, which a snippet has given to `show`."""
    if not isinstance(value, dict):
        # An MP3 need not have a tag. Here, bytes that begin like one are meant as one.
        return _from_file(value) or _from_file(value, "audio/mpeg")
    record = value.get("resource", value)  # MCP can embed a file as a resource
    if not isinstance(record, dict):
        return None
    return _from_record(record) if _data_key(record) else _from_file(record.get("data"))


def _from_file(data: Any, declared: str = "") -> Media | None:
    # Lua has no bytes, so a PDF that happens to be valid UTF-8 comes as text.
    if isinstance(data, str) and data.startswith("%PDF-") and "%%EOF" in data[-16:]:
        data = data.encode(errors="replace")
    media_type = isinstance(data, bytes) and media_type_of(data, declared)
    return Media(data, media_type) if media_type else None


def _data_key(record: dict[Any, Any]) -> str | None:
    """Return the key of a record's file, if it has one beside a media type."""
    if "blob" in record and "uri" in record:  # MCP's resources need not have a type
        return "blob"
    key = next((key for key in ("data", "blob") if key in record), None)
    return key if key and any(name in record for name in _TYPE_FIELDS) else None


def _is_always_base64(record: dict[Any, Any]) -> bool:
    """Say whether a record is pydantic-ai's `BinaryContent`, or one of MCP's blocks."""
    is_block = record.get("type") in ("image", "audio") or ("blob" in record and "uri" in record)
    return is_block or record.get("kind") == "binary"


def _from_record(record: dict[Any, Any]) -> Media | None:
    data = record[_data_key(record)]
    declared = next((each for each in map(record.get, _TYPE_FIELDS) if isinstance(each, str)), "")
    if isinstance(data, str):
        with suppress(ValueError):
            pieces = _decoded_pieces(data)
            if media_type := media_type_of(first := next(pieces, b""), declared):
                return Media(b"".join([first, *pieces]), media_type)
    return _from_file(data, declared)


def _decoded_pieces(base64: str) -> Iterator[bytes]:
    """Decode base64 in either alphabet, with or without line breaks and padding."""
    waiting = b""
    for start in range(0, len(base64), _CHARACTERS_AT_ONCE):
        pause()
        end = start + _CHARACTERS_AT_ONCE
        waiting += base64[start:end].encode("ascii").translate(_FROM_URL_SAFE, b"\r\n=")
        whole = len(waiting) if end >= len(base64) else len(waiting) // 4 * 4
        yield binascii.a2b_base64(waiting[:whole] + b"=" * (-whole % 4), strict_mode=True)
        waiting = waiting[whole:]
