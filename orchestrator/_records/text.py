"""Data as text, for models, traces and the command line."""

import base64
import json
import math
from collections.abc import Iterator

from orchestrator._records.media import is_media

_quote = json.JSONEncoder(ensure_ascii=False).encode
# Python refuses to write much longer integers in decimal, because that takes quadratic time.
_DECIMAL_BITS = 14_000


def as_text(data: object, limit: int | None = None) -> str:
    """Return text as itself and anything else as JSON, cut after `limit` characters."""
    if isinstance(data, str):
        return cut(sendable(data[: limit and limit + 1]), limit)
    return as_json(data, limit)


def as_json(data: object, limit: int | None = None) -> str:
    """Return JSON, cut after `limit` characters. The work grows with `limit`, not with the data."""
    pieces, length = [], 0
    for piece in _pieces(data, limit):
        pieces.append(piece)
        length += len(piece)
        if limit and length > limit:
            break
    return cut(sendable("".join(pieces)), limit)


def cut(text: str, limit: int | None) -> str:
    if limit is None or len(text) <= limit:
        return text
    return f"{text[:limit]}\n[cut after {limit:,} characters]"


def sendable(text: str) -> str:
    """Spell out lone surrogates, which UTF-8 cannot encode."""
    return text.encode(errors="backslashreplace").decode()


def listed(names: list[str]) -> str:
    """Join names as a sentence does: "A, B and C"."""
    return " and ".join([", ".join(names[:-1]), names[-1]] if len(names) > 1 else names)


def _pieces(data: object, limit: int | None) -> Iterator[str]:
    if isinstance(data, dict):
        yield "{"
        for index, (key, value) in enumerate(data.items()):
            name = _scalar(key, limit)
            name = name if name.startswith('"') else _quote(name)
            yield f", {name}: " if index else f"{name}: "
            yield from _pieces(value, limit)
        yield "}"
    elif isinstance(data, list | tuple):
        yield "["
        for index, item in enumerate(data):
            if index:
                yield ", "
            yield from _pieces(item, limit)
        yield "]"
    else:
        yield _scalar(data, limit)


def _scalar(value: object, limit: int | None) -> str:
    match value:
        case str():
            return _quote(value[:limit])
        case bytes():
            return _quote(f"base64:{base64.b64encode(value[:limit]).decode()}")
        case int() if value.bit_length() > _DECIMAL_BITS:
            return _quote(hex(value))
        case float() if not math.isfinite(value):
            return _quote(str(value))
        case None | int() | float():
            return _quote(value)
    return _quote(f"<{type(value).__name__}>" if is_media(value) else repr(value))
