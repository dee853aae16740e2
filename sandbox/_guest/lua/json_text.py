"""Implements Lua's `json` table and the printing of tables. Values are passed as MessagePack."""

import json
from typing import Any

from sandbox._wire.packing import pack, unpack
from sandbox._wire.values import to_plain


def to_json(packed: bytes) -> bytes:
    return _dumps(_sorted(unpack(packed)), allow_nan=False)


def show(packed: bytes) -> bytes:
    """Format a value as JSON for `print`, also allowing NaN, infinities and non-UTF-8 strings."""
    return _dumps(_sorted(unpack(packed), spell_bytes=True))


def from_json(text: bytes) -> bytes:
    return pack(to_plain(json.loads(text)))


def _dumps(data: Any, **options: Any) -> bytes:
    return json.dumps(data, ensure_ascii=False, separators=(",", ":"), **options).encode()


def _sorted(data: Any, spell_bytes: bool = False) -> Any:
    """Sort every map's keys, so that equal Lua tables, which are unordered, give equal text."""
    if isinstance(data, dict):
        keys = sorted(data, key=str)
        return {_sorted(key, spell_bytes): _sorted(data[key], spell_bytes) for key in keys}
    if isinstance(data, list):
        return [_sorted(item, spell_bytes) for item in data]
    return (
        data.decode(errors="backslashreplace") if spell_bytes and isinstance(data, bytes) else data
    )


CONVERSIONS = {b"to_json": to_json, b"show": show, b"from_json": from_json}
