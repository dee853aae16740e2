"""Tasks that carry images or other media, as pydantic-ai's content types."""

import sys
from typing import Any

from sandbox.embedding import pause


def is_media(value: object) -> bool:
    # A program that has media has imported pydantic-ai, so there is no need to import it here.
    messages: Any = sys.modules.get("pydantic_ai.messages")
    return bool(messages) and isinstance(value, messages.BinaryContent | messages.FileUrl)


def parts_of(task: object) -> list[Any] | None:
    """Return the parts of a task that is media or a list with media in it, and otherwise `None`."""
    parts = list(task) if isinstance(task, list | tuple) else [task]
    for part in parts:
        pause()
        if is_media(part):
            return parts
    return None
