"""Repairs a value that was sent in another form than its type asks for.

Lua writes an empty map as it writes an empty list, and models often send a list or a map as JSON
text. A type hint may name `pd.DataFrame`, `pd.Series` or `np.ndarray`, for which Lua, a model and a
sandbox without `dataframes` can send only lists and maps. A repair is made only where the value
does not fit as it is.
"""

import json
import sys
from contextlib import suppress
from functools import partial
from typing import Any

from sandbox._host.values.plain import is_small
from sandbox._wire import bounds
from sandbox._wire.bounds import MB
from sandbox._wire.pacing import pause, wait_for_thread
from sandbox._wire.text import text_in
from sandbox._wire.values import to_plain

JSON_SCHEMAS: dict[str, dict[str, Any]] = {
    "pandas.DataFrame": {
        "type": "array",
        "items": {"type": "object", "additionalProperties": True},
    },
    "pandas.Series": {"type": "array", "items": {}},
    "numpy.ndarray": {"type": "array", "items": {}},
}
"""The plain form of each class."""


class Repairs:
    """Makes the repairs to one value."""

    def __init__(self) -> None:
        self._parsed: dict[int, tuple[str | bytes, Any]] = {}
        """Maps a text's id to the text, which keeps that id from being reused, and its data."""
        self._text_left = bounds.JSON_TEXT

    def as_container(self, found: Any, wanted: type) -> Any:
        """Return the list, the map or the text that a value stands for, or else the value itself.

        Args:
            found: What the value has in a place where one of those is declared.
            wanted: `list`, `dict` or `str`.
        """
        if wanted is dict and isinstance(found, list) and not found:
            return {}
        if wanted is str:
            return whole_characters(found)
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
                raise ValueError(f"a value may hold {bounds.JSON_TEXT // MB} MB of JSON text")
            try:
                self._parsed[id(text)] = text, to_plain(json.loads(text))
            except RecursionError:
                raise ValueError(bounds.TOO_DEEP) from None
            self._text_left -= len(text)
        return self._parsed[id(text)][1]


def whole_characters(value: Any) -> Any:
    """Turn bytes into text if they are text that was cut inside a character, as Lua's may be."""
    text = text_in(value) if isinstance(value, bytes) else None
    return text if text and "\ufffd" in text else value


def dataframe_class(kind: object) -> str | None:
    """Return the full name of one of the three classes, or `None` for any other."""
    for name in JSON_SCHEMAS:
        module, _, member = name.partition(".")
        if kind is getattr(sys.modules.get(module), member, NotImplemented):
            return name
    return None


def from_plain(name: str, value: list[Any] | dict[Any, Any]) -> Any:
    """Build an instance of the class that has this full name, or raise `ValueError`."""
    builders = {"pandas.DataFrame": _dataframe, "pandas.Series": _series, "numpy.ndarray": _array}
    return builders[name](value)


def _dataframe(value: list[Any] | dict[Any, Any]) -> Any:
    columns = _columns_of(value) if isinstance(value, list) else value
    if len(columns) > bounds.DATAFRAME_COLUMNS:
        raise ValueError(f"a DataFrame may have {bounds.DATAFRAME_COLUMNS:,} columns")
    lengths = {len(column) if isinstance(column, list) else None for column in columns.values()}
    if None in lengths or len(lengths) > 1:
        raise ValueError("a DataFrame needs a list of records, or a map of lists of one length")
    build = partial(sys.modules["pandas"].DataFrame, {k: _series(v) for k, v in columns.items()})
    return build() if is_small(value) else wait_for_thread(build)


def _columns_of(records: list[Any]) -> dict[Any, list[Any]]:
    columns: dict[Any, list[Any]] = {}
    for row, record in enumerate(records):
        if not isinstance(record, dict) and not (isinstance(record, list) and not record):
            raise ValueError(f"a DataFrame needs a list of records, and item {row} is not one")
        for name in record:
            pause()
            if name not in columns:
                # Records that each have keys of their own would make a table of quadratic size.
                if (len(columns) + 1) * len(records) > 2 * bounds.VALUE_ELEMENTS:
                    raise ValueError(bounds.TOO_MANY)
                columns[name] = [None] * len(records)
            columns[name][row] = record[name]
    return columns


def _series(value: list[Any] | dict[Any, Any]) -> Any:
    pause()
    pandas = sys.modules["pandas"]
    if isinstance(value, dict):
        return _series(list(value.values())).set_axis(pandas.Index(_series(list(value))))
    return pandas.Series(value)


def _array(value: list[Any] | dict[Any, Any]) -> Any:
    if not isinstance(value, list):
        raise ValueError("an array needs a list")
    # numpy would pad every text to the length of the longest, so text is kept as objects.
    return sys.modules["numpy"].array(value, dtype=None if _is_numeric(value) else object)


def _is_numeric(value: Any) -> bool:
    pause()
    return (
        all(map(_is_numeric, value)) if isinstance(value, list) else isinstance(value, int | float)
    )
