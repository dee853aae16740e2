"""Measures JSON data, so that work which cannot pause is bounded before it starts."""

from typing import Any

from sandbox.embedding import pause

_CHARACTERS_PER_VALUE = 100
HOW_SIZE_IS_COUNTED = f"each value counts as 1, and so do {_CHARACTERS_PER_VALUE} characters"


def json_size(data: Any) -> float:
    pause()
    if isinstance(data, dict):
        return 1 + sum(json_size(key) - 1 + json_size(value) for key, value in data.items())
    if isinstance(data, list):
        return 1 + sum(map(json_size, data))
    if isinstance(data, str | bytes):
        return 1 + len(data) / _CHARACTERS_PER_VALUE
    # An integer beyond 64 bits is slow to write in decimal.
    return 1 + (data.bit_length() // 64 if isinstance(data, int) else 0)
