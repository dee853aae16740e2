"""The work behind Lua's `json` table. Values come and go as MessagePack."""

import json
from typing import Any

from sandbox._wire.packing import pack, unpack
from sandbox._wire.values import plain


def to_json(packed: bytes) -> bytes:
    return json.dumps(
        _sorted(unpack(packed)), ensure_ascii=False, allow_nan=False, separators=(",", ":")
    ).encode()


def _sorted(data: Any) -> Any:
    """A table has no order of its own, so equal tables need sorting to give equal text."""
    if isinstance(data, dict):
        return {key: _sorted(data[key]) for key in sorted(data, key=str)}
    return [_sorted(item) for item in data] if isinstance(data, list) else data


def from_json(text: bytes) -> bytes:
    return pack(plain(json.loads(text)))
