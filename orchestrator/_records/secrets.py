"""Takes the user's secrets out of what tools return and raise."""

import re
from collections.abc import Iterable
from itertools import chain
from operator import is_
from typing import Any

from orchestrator._records.errors import ConfigError
from sandbox.embedding import is_dataframe, pause, without_url_secrets

_REPLACEMENT = "[secret]"
_SCALARS = frozenset({type(None), bool, int, float})
_WITHOUT_TEXT = "biufcmM"
"""numpy's kinds for numbers, truth values and times."""


class Secrets:
    """Each method returns the very object that it was given, if that has no secret."""

    def __init__(self, texts: Iterable[str] = ()) -> None:
        is_list = isinstance(texts, Iterable) and not isinstance(texts, str | bytes | dict)
        texts = list(texts) if is_list else [""]
        if not all(isinstance(text, str) and text.strip() for text in texts):
            raise ConfigError("secrets must be a list of texts, of which none is blank or None")
        # The longest comes first, or a secret that begins another would leave that one's end.
        texts = sorted({text.strip() for text in texts}, key=len, reverse=True)
        pattern = "|".join(map(_in_any_spelling, texts))
        self._in_text = re.compile(pattern) if texts else None
        self._in_bytes = re.compile(pattern.encode())

    def __bool__(self) -> bool:
        return self._in_text is not None

    def hide_in_text(self, text: str) -> str:
        return self._in_text.sub(_REPLACEMENT, text) if self._in_text else text

    def hide_in_error(self, error: BaseException) -> str:
        return without_url_secrets(self.hide_in_text(str(error)))

    def hide_in(self, data: Any) -> Any:
        """Take plain data, which may hold DataFrames. Call this through `in_slices`."""
        if isinstance(data, str):
            return self.hide_in_text(data)
        if isinstance(data, bytes):
            return self._in_bytes.sub(_REPLACEMENT.encode(), data) if self else data
        if isinstance(data, dict):
            parts = [*chain.from_iterable(data.items())]
            hidden = self.hide_in(parts)
            return data if hidden is parts else dict(zip(hidden[::2], hidden[1::2], strict=True))
        if type(data) in (list, tuple, set, frozenset):
            hidden = []
            for item in data:
                pause()
                hidden.append(item if type(item) in _SCALARS else self.hide_in(item))
            return data if all(map(is_, hidden, data)) else type(data)(hidden)
        return self._hide_in_table(data) if is_dataframe(data) else data

    def _hide_in_table(self, table: Any) -> Any:
        import numpy as np  # whoever made the table has imported it

        if isinstance(table, np.ndarray):
            cells = [] if table.dtype.kind in _WITHOUT_TEXT else table.tolist()
            if (hidden := self.hide_in(cells)) is cells:
                return table
            return np.array(hidden, dtype=object if table.dtype.kind == "O" else None)
        if table.ndim == 1:
            copy = self._hide_in_column(table).copy(deep=False)
            copy.name = self.hide_in(table.name)
        else:
            copy = table.copy(deep=False)
            for position in range(table.shape[1]):
                copy.isetitem(position, self._hide_in_column(table.iloc[:, position]))
            copy.columns = self._hide_in_column(table.columns)
        copy.index = self._hide_in_column(table.index)
        return copy

    def _hide_in_column(self, column: Any) -> Any:
        cells = [] if column.dtype.kind in _WITHOUT_TEXT else column.tolist()
        return column if self.hide_in(cells) is cells else column.map(self.hide_in)


def _in_any_spelling(text: str) -> str:
    """Each branch begins with a literal, so that `re` skips quickly to where one could match."""
    rest = "".join(f"(?:{'|'.join(_spellings(letter))})" for letter in text[1:])
    return "|".join(first + rest for first in _spellings(text[0]))


def _spellings(letter: str) -> list[str]:
    """Libraries differ in which letters they percent-encode, and in the case of the digits."""
    encoded = "".join(f"%(?i:{byte:02x})" for byte in letter.encode())
    return [re.escape(letter), encoded, *([r"\+"] if letter == " " else [])]
