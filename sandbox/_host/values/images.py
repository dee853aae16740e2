"""Recognizes images in plain data, and collects those that a snippet shows.

The bytes are hostile, so the host reads only the signature at their start.
"""

import binascii
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from sandbox._wire import bounds
from sandbox._wire.bounds import MB
from sandbox._wire.pacing import pause

# These are the formats that providers and browsers read. SVG is left out because it can hold code.
_SIGNATURE = re.compile(
    rb"(?P<png>\x89PNG\r\n\x1a\n)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF.{4}WEBP)",
    re.DOTALL,
)
_TYPE_FIELDS = ("media_type", "mime_type", "mimeType")
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_CHARACTERS_AT_ONCE = 2**17


@dataclass(frozen=True, repr=False)
class Image:
    """An image that a snippet showed.

    result = await box.run("plt.plot([1, 4, 9]); plt.show()")
    Path("chart.png").write_bytes(result.images[0].data)
    """

    data: bytes
    """The bytes of its file. They come from a snippet, and only their signature was checked."""
    media_type: str
    """One of `image/png`, `image/jpeg`, `image/gif` and `image/webp`."""

    def __repr__(self) -> str:
        return f"<{self.media_type}, {len(self.data):,} bytes>"


@dataclass(frozen=True)
class ImageLimits:
    """Limits on a group of images. The defaults are those on the images of one snippet."""

    count: int = bounds.IMAGES
    """How many there may be."""
    size: int = bounds.IMAGE_SIZE
    """The most bytes that one may have."""
    total_size: int = bounds.IMAGES_SIZE
    """The most bytes that they may have together."""

    def problem(self, images: Sequence[Image]) -> str | None:
        """Say which limit these `images` are past, or return `None` if they fit."""
        sizes = [len(image.data) for image in images]
        if len(sizes) > self.count:
            return f"the limit is {self.count} images"
        if (largest := max(sizes, default=0)) > self.size:
            return f"it has {largest:,} bytes, and the limit is {self.size / MB:g} MB"
        if sum(sizes) > self.total_size:
            return f"the limit is {self.total_size / MB:g} MB of images in all"
        return None

    def select(self, images: Iterable[Image]) -> list[Image]:
        """Go through `images` in order, and return each that fits with those taken before it."""
        taken: list[Image] = []
        for image in images:
            if len(taken) < self.count and not self.problem([*taken, image]):
                taken.append(image)
        return taken


def split_images(data: Any) -> tuple[Any, list[Image]]:
    """Take the images out of plain data. Call it through `in_slices`.

    An image is the bytes of a PNG, JPEG, GIF or WebP file, or a map that has those bytes or their
    base64 beside a media type, as MCP's blocks and pydantic-ai's `BinaryContent` do.

    Args:
        data: Plain data, which is not changed. Up to 10,000 of its elements are searched.

    Returns:
        The data with a short description in place of each image's bytes, and the images in order.
    """
    search = _Search()
    rest = search.without_images(data)
    return rest if search.images else data, search.images


class _Search:
    def __init__(self) -> None:
        self.images: list[Image] = []
        self._elements_left = bounds.ELEMENTS_SEARCHED_FOR_IMAGES

    def without_images(self, value: Any) -> Any:
        if isinstance(value, bytes) and (image := _from_bytes(value)):
            self.images.append(image)
            return repr(image)
        if not isinstance(value, list | dict) or len(value) > self._elements_left:
            return value
        self._elements_left -= len(value)
        if isinstance(value, list):
            return [self.without_images(item) for item in value]
        return {key: self.without_images(item) for key, item in _with_bytes(value).items()}


def image_in(value: Any) -> Image | None:
    if isinstance(value, dict):
        record = value.get("resource", value)  # MCP can embed an image as a resource
        record = _with_bytes(record) if isinstance(record, dict) else {}
        value = record.get("data", record.get("blob"))
    return _from_bytes(value) if isinstance(value, bytes) else None


def _from_bytes(data: bytes) -> Image | None:
    # The type that came with the bytes is ignored, because a provider refuses one that is wrong.
    match = _SIGNATURE.match(data)
    return Image(data, f"image/{match.lastgroup}") if match else None


def _with_bytes(record: dict[Any, Any]) -> dict[Any, Any]:
    """If a record holds an image as base64, return a copy that holds its bytes."""
    key = "data" if "data" in record else "blob"
    if isinstance(text := record.get(key), str) and any(name in record for name in _TYPE_FIELDS):
        with suppress(ValueError):
            pieces = _decoded_pieces(text)
            if _SIGNATURE.match(first := next(pieces, b"")):
                return record | {key: b"".join([first, *pieces])}
    return record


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
