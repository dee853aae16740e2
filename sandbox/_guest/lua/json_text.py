"""Implements Lua's `json` table and the printing of tables. Values are passed as MessagePack."""

import json
from typing import Any

from sandbox._wire.packing import pack, unpack
from sandbox._wire.values import to_plain


def to_json(packed: bytes) -> bytes:
    return _dumps(_sorted(unpack(packed)), allow_nan=False)


def show(packed: bytes) -> bytes:
    """Format a value as JSON for `print`, also allowing NaN, infinities and non-UTF-8 strings."""
    return _dumps(_sorted(unpack(packed), to_show=True))


def from_json(text: bytes) -> bytes:
    # Given bytes, `json` guesses their encoding, and a confined process cannot import its codec.
    return pack(to_plain(json.loads(text.decode(errors="surrogatepass").removeprefix("\ufeff"))))


def _dumps(data: Any, **options: Any) -> bytes:
    return json.dumps(data, ensure_ascii=False, separators=(",", ":"), **options).encode()


def _sorted(data: Any, to_show: bool = False) -> Any:
    """Sort every map's keys, so that equal Lua tables, which are unordered, give equal text."""
    if isinstance(data, dict):
        if not to_show:
            _check_keys(data)
        keys = sorted(data, key=str)
        return {_sorted(key, to_show): _sorted(data[key], to_show) for key in keys}
    if isinstance(data, list):
        return [_sorted(item, to_show) for item in data]
    return data.decode(errors="backslashreplace") if to_show and isinstance(data, bytes) else data


def _check_keys(data: dict[Any, Any]) -> None:
    for key in data:
        if not isinstance(key, str | bytes) and (text := json.dumps(key)) in data:
            raise ValueError(f'the keys {text} and "{text}" are the same in JSON')


CONVERSIONS = {b"to_json": to_json, b"show": show, b"from_json": from_json}
