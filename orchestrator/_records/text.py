"""Data as text, for models, traces and the command line, and the media that cannot be text."""

import base64
import io
import json
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeAlias

from orchestrator._records.dataframes import summary
from sandbox.embedding import cut, is_dataframe, pause, sendable, text_in

_encode = json.JSONEncoder(ensure_ascii=False).encode
_CHARACTERS_AT_ONCE = 2**17
_ITEMS_AT_ONCE = 50
# Python refuses to write much longer integers in decimal, because that takes quadratic time.
_DECIMAL_BITS = 14_000
_MAX_DEPTH = 150
"""Plain data is never this deep, but a tool's result is shown before it is checked for a cycle."""
_SMALL_ELEMENTS, _SMALL_LENGTH = 64, 500
_ONLY_TEXT = frozenset([str])
_LEAST_ROOM = 30
"""With fewer characters than this, the note on what is omitted would be all that is shown."""

_Entry: TypeAlias = tuple[str, Any]
"""A value in a map or a list, after its key as JSON. In a list, the key is empty."""


def as_text(data: object, limit: int | None = None) -> str:
    """Return text as itself and anything else as JSON, in about `limit` characters at most."""
    return sendable(cut(data, limit)) if isinstance(data, str) else as_json(data, limit)


def as_json(data: object, limit: int | None = None) -> str:
    """Return JSON for a model or a person to read, in about `limit` characters at most.

    A longer value keeps its start and its end, and says how much is missing between them. The work
    grows with `limit`, and not with the data. Bytes are shown as their text, or else described.
    """
    return _abridged(data, sys.maxsize if limit is None else limit)


def as_exact_json(data: object) -> str:
    """Return JSON that leaves nothing out. Bytes are written in base64."""
    return "".join(_pieces(data, None))


def _key_text(key: object) -> str:
    return sendable(key) if isinstance(key, str) else as_exact_json(key)


def as_json_data(data: object) -> Any:
    """Copy data into a form that every JSON encoder accepts, and that can be sent as UTF-8."""
    if isinstance(data, dict):
        return {_key_text(key): as_json_data(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [as_json_data(item) for item in data]
    return sendable(data) if isinstance(data, str) else json.loads(_scalar(data, None))


def whole_text(data: object, most: float) -> str | None:
    """Return text as itself, and anything else as JSON if that has at most `most` characters."""
    if isinstance(data, str) or most == math.inf:
        return as_text(data)
    return _if_it_fits(data, int(most))


def with_bytes_as_text(data: Any) -> Any:
    """Copy plain data with text in place of its bytes. Raise `ValueError` if any are not text."""
    pause()
    if isinstance(data, dict):
        return {with_bytes_as_text(k): with_bytes_as_text(v) for k, v in data.items()}
    if isinstance(data, list | tuple):
        return [*map(with_bytes_as_text, data)]
    if not isinstance(data, bytes):
        return data
    if (text := text_in(data)) is None:
        raise ValueError(_binary(data))
    return text


def with_line(task: object, line: str) -> object:
    """Add a line of text to the end of a task that a model is to read."""
    return [*parts, line] if (parts := parts_of(task)) else f"{as_text(task)}\n{line}"


def _binary(data: bytes) -> str:
    return f"{len(data):,} bytes that are not text, starting {data[:8].hex(' ')}"


def _shown_bytes(data: bytes, limit: int) -> str:
    if (text := text_in(data[: 4 * limit + 4])) is None:
        return f"<{_binary(data)}>"
    # Only Python has bytes that are valid text. Lua's are strings that were cut in a character.
    return text if "\ufffd" in text else f"b'{text}'"


def listed(names: list[str]) -> str:
    """Join names as a sentence does: "A, B and C"."""
    return " and ".join([", ".join(names[:-1]), names[-1]] if len(names) > 1 else names)


def _omitted(count: int, what: str) -> str:
    return f"[{count:,} {what} omitted]"


def _summarized(data: Any) -> Any:
    is_summarized = hasattr(type(data), "shape") and is_dataframe(data)
    return summary(data, as_json) if is_summarized else data


def _abridged(data: Any, room: int) -> str:
    data = _summarized(data)
    if (whole := _if_it_fits(data, room)) is not None:
        return whole
    if isinstance(data, bytes):
        head, tail = (text_in(part) for part in (data[: room // 2], data[len(data) - room // 2 :]))
        if head is None or tail is None:
            return _quote(f"<{_binary(data)}>")
        return _quote(f"{head} {_omitted(len(data) - room // 2 * 2, 'bytes')} {tail}")
    if isinstance(data, int) and data.bit_length() > _DECIMAL_BITS:
        return f"[an integer of {data.bit_length():,} bits]"
    if not isinstance(data, dict | list | tuple):
        return _quote(cut(data, room)) if isinstance(data, str) else cut(_scalar(data, None), room)
    if not data:
        return "".join(_pieces(data, None))
    opening, closing = "{}" if isinstance(data, dict) else "[]"
    return f"{opening}{', '.join(_abridged_entries(data, room - _LEAST_ROOM))}{closing}"


def _abridged_entries(data: Any, room: int) -> list[str]:
    """Write the first and the last entries of a list or a map, and count those between them."""
    head, first_left_out = _whole_entries(_entries(data, iter, room), room // 2)
    others = islice(_entries(data, reversed, room), len(data) - len(head))
    tail, last_left_out = _whole_entries(others, room // 2)
    left_out = len(data) - len(head) - len(tail)
    # Any room that remains goes to the entry on each side of the gap.
    sides = [(head, first_left_out), (tail, last_left_out)][:left_out]
    share = (room - sum(len(text) + 2 for text in head + tail)) // max(len(sides), 1)
    for side, entry in sides:
        if entry and share >= _LEAST_ROOM:
            label, value = entry
            side.append(label + _abridged(value, max(share - len(label), _LEAST_ROOM)))
            left_out -= 1
    gap = [_omitted(left_out, "entries" if isinstance(data, dict) else "items")] if left_out else []
    return [*head, *gap, *reversed(tail)]


def _entries(data: Any, order: Callable[[Any], Iterator[Any]], limit: int) -> Iterator[_Entry]:
    if isinstance(data, dict):
        return ((f"{_key(key, max(limit, 0))}: ", value) for key, value in order(data.items()))
    return (("", item) for item in order(data))


def _whole_entries(entries: Iterator[_Entry], room: int) -> tuple[list[str], _Entry | None]:
    """Write entries for as long as they fit. Return them, and the first that did not fit."""
    written: list[str] = []
    for label, value in entries:
        if (text := _if_it_fits(value, room - len(label))) is None:
            return written, (label, value)
        written.append(label + text)
        room -= len(written[-1]) + 2
    return written, None


def _is_small_json(data: object) -> bool:
    """Say whether data is small, and has only what `json` writes exactly as `_pieces` would."""
    waiting: list[Any] = [data]
    for part in waiting:
        kind = type(part)
        if kind is list or kind is dict:
            if len(waiting) + len(part) > _SMALL_ELEMENTS:
                return False
            waiting += part
            if kind is dict:
                if not _ONLY_TEXT.issuperset(map(type, part)):
                    return False
                waiting += part.values()
        elif kind is str:
            if len(part) > _SMALL_LENGTH:
                return False
        elif kind is int or kind is float:
            if not -1e30 < part < 1e30:  # NaN fails this too
                return False
        elif kind is not bool and part is not None:
            return False
    return True


def _if_it_fits(data: object, room: int) -> str | None:
    if _is_small_json(data):  # as the arguments and the results of most calls are
        pause()
        whole = str(data) if type(data) is int else _quote(data)
        return whole if len(whole) <= room else None
    text, length = io.StringIO(), 0
    for piece in _pieces(data, max(room, 0)):
        if (length := length + text.write(piece)) > room:
            return None
    return text.getvalue()


def _pieces(data: object, limit: int | None, depth: int = 0) -> Iterator[str]:
    """Yield JSON piece by piece. A text longer than `limit` is written only as far as that."""
    pause()
    data = _summarized(data)
    if depth > _MAX_DEPTH:
        yield '"..."'
    elif isinstance(data, dict):
        yield "{"
        for index, (key, value) in enumerate(data.items()):
            yield ", " if index else ""
            yield from _pieces(key, limit) if isinstance(key, str) else [_key(key, limit)]
            yield ": "
            yield from _pieces(value, limit, depth + 1)
        yield "}"
    elif isinstance(data, list | tuple):
        yield "["
        for start in range(0, len(data), _ITEMS_AT_ONCE):
            yield ", " if start else ""
            yield from _items(data[start : start + _ITEMS_AT_ONCE], limit, depth + 1)
        yield "]"
    elif isinstance(data, str) and len(text := data[:limit]) > _CHARACTERS_AT_ONCE:
        yield '"'
        for start in range(0, len(text), _CHARACTERS_AT_ONCE):
            pause()
            yield _quote(text[start : start + _CHARACTERS_AT_ONCE])[1:-1]
        yield '"'
    else:
        yield _scalar(data, limit)


def _items(items: Sequence[Any], limit: int | None, depth: int) -> Iterator[str]:
    """Yield some items of a list, with commas between them. Small ones are written together."""
    if _is_small_json(items):
        pause()
        yield _quote(items)[1:-1]
    elif len(items) == 1:
        yield from _pieces(items[0], limit, depth)
    else:
        for index, item in enumerate(items):
            yield ", " if index else ""
            yield from _items([item], limit, depth)


def _key(key: object, limit: int | None) -> str:
    name = _scalar(key, limit)
    return name if name.startswith('"') else _quote(name)


def _quote(value: object) -> str:
    text = _encode(value)
    # JSON has an escape for a lone surrogate, which UTF-8 cannot encode.
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _scalar(value: object, limit: int | None) -> str:
    match value:
        case str():
            return _quote(value[:limit])
        case bytes() if limit is None:
            return _quote(f"base64:{base64.b64encode(value).decode()}")
        case bytes() if limit is not None:
            return _quote(_shown_bytes(value, limit))
        case int() if limit is not None and value.bit_length() > max(4 * limit, _DECIMAL_BITS):
            return _quote(hex(value >> (value.bit_length() - 4 * limit)))  # its first digits
        case int() if value.bit_length() > _DECIMAL_BITS:
            return _quote(hex(value))
        case float() if not math.isfinite(value):
            return _quote(str(value))
        case None | int() | float():
            return _quote(value)
    return _quote(f"<{type(value).__name__}>" if is_media(value) else repr(value))


def is_media(value: object) -> bool:
    # A program that has media has imported pydantic-ai, so there is no need to import it here.
    messages: Any = sys.modules.get("pydantic_ai.messages")
    return bool(messages) and isinstance(value, messages.BinaryContent | messages.FileUrl)


def parts_of(task: object) -> list[Any] | None:
    """Return the parts of a task that is media or a list with media in it, and otherwise `None`."""
    if type(task) is str:
        return None
    parts = list(task) if isinstance(task, list | tuple) else [task]
    one_of_each_type = dict(zip(map(type, parts), parts, strict=True)).values()
    return parts if any(map(is_media, one_of_each_type)) else None
