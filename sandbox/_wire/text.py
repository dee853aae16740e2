"""Makes text fit to be sent: valid as UTF-8, and no longer than a limit."""

import re

from sandbox._wire import bounds

_OMISSION = re.compile(r"\n\[([0-9]{1,3}(?:,[0-9]{3}){0,6}) characters omitted\]\n")
_NOT_CUT_TEXT = re.compile(
    "[\x00-\x08\x0e-\x1a\x1c-\x1f\udcc0\udcc1\udcf5-\udcff]|[\udc80-\udcff]{7}"
    "|(?<![\udc80-\udcff])[\udc80-\udcbf]{4}"
)
"""Control characters, and the invalid bytes that no cutting and joining of UTF-8 leaves behind."""


def text_in(data: bytes) -> str | None:
    """Return the text that these bytes are, or `None` if they are other data.

    Args:
        data: UTF-8, which may have been cut inside its characters, as Lua's `string.sub` does. Each
            part of a character becomes U+FFFD.
    """
    is_text = not _NOT_CUT_TEXT.search(data.decode(errors="surrogateescape"))
    return data.decode(errors="replace") if is_text else None


def sendable(text: str) -> str:
    """Return text that UTF-8 can encode, with U+FFFD in place of each lone surrogate.

    Args:
        text: Any text. Two surrogates that form a pair become the character that they stand for.
    """
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def cut(text: str, limit: int | None) -> str:
    """Return the start and the end of a long text, with a note of how much is missing between them.

    Args:
        text: Any text. If it has been cut before, as a snippet's output may have been, the note
            also counts what was missing already.
        limit: The number of characters to keep, or `None` to keep them all.
    """
    if limit is None or len(text) <= limit:
        return text
    start, end = limit - limit // 2, len(text) - limit // 2
    omitted = end - start
    # No text that was cut before is longer than a snippet's output, so the search can stop there.
    if earlier := _OMISSION.search(text, start, min(end, bounds.OUTPUT_SIZE)):
        omitted += int(earlier[1].replace(",", "")) - len(earlier[0])
    return text[:start] + omission(omitted) + text[end:]


def omission(characters: int) -> str:
    return f"\n[{characters:,} characters omitted]\n"
