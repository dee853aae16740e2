"""Repairs a value that was sent in another form than its type asks for.

Lua writes an empty map as it writes an empty list, and models often send a list or a map as JSON
text. A repair is made only where the value does not fit as it is.
"""

import json
from contextlib import suppress
from typing import Any

from sandbox._wire import bounds
from sandbox._wire.values import to_plain


class Repairs:
    """Makes the repairs to one value."""

    def __init__(self) -> None:
        self._parsed: dict[int, tuple[str | bytes, Any]] = {}
        """Maps a text's id to the text, which keeps that id from being reused, and its data."""
        self._text_left = bounds.JSON_TEXT

    def as_container(self, found: Any, wanted: type) -> Any:
        """Return the list or the map that a value stands for, or else the value itself.

        Args:
            found: What the value has in a place where a container is declared.
            wanted: `list` or `dict`.
        """
        if wanted is dict and isinstance(found, list) and not found:
            return {}
        if isinstance(found, str) and found[:100].lstrip()[:1] == ("{" if wanted is dict else "["):
            with suppress(ValueError):
                return self.parsed(found)
        return found

    def parsed(self, text: str | bytes) -> Any:
        """Return the plain data that a JSON text stands for.

        Args:
            text: The JSON text.

        Raises:
            ValueError: The text is not valid JSON, or is past the limit.
        """
        if id(text) not in self._parsed:
            if len(text) > self._text_left:
                raise ValueError(
                    f"a value may hold {bounds.JSON_TEXT // bounds.MB} MB of JSON text"
                )
            try:
                self._parsed[id(text)] = text, to_plain(json.loads(text))
            except RecursionError:
                raise ValueError(bounds.TOO_DEEP) from None
            self._text_left -= len(text)
        return self._parsed[id(text)][1]
