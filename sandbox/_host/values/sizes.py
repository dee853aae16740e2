"""Measures values."""

import sys
from typing import Any

from sandbox._host.base.slices import SLICED, pause
from sandbox._wire.dataframes.objects import is_dataframe, memory_size

_CHARACTERS_PER_ELEMENT = 10
_BITS_PER_ELEMENT = 14


def is_small(value: Any) -> bool:
    """Say quickly whether a value has up to 1,000 elements, 10,000 characters or 14,000 bits."""
    waiting, elements = [value], 1000
    for part in waiting:
        if isinstance(part, str | bytes):
            elements -= len(part) // _CHARACTERS_PER_ELEMENT
        elif isinstance(part, list | dict):
            elements -= len(part)
            if elements >= 0:
                waiting += [*part, *part.values()] if isinstance(part, dict) else part
        elif isinstance(part, int):
            elements -= part.bit_length() // 64 and part.bit_length() // _BITS_PER_ELEMENT
        elif hasattr(part, "shape") and is_dataframe(part):
            return False
        if elements < 0:
            return False
    return True


def size_of(data: Any) -> int:
    """Return the bytes of memory that plain data takes. Call it through `in_slices`.

    Args:
        data: Plain data, such as `to_plain` returns. A part that it holds twice counts twice.
    """
    pause()
    if hasattr(data, "shape") and is_dataframe(data):
        return memory_size(data, SLICED)
    size = sys.getsizeof(data)
    if isinstance(data, dict):
        return size + sum(map(size_of, data)) + sum(map(size_of, data.values()))
    return size + sum(map(size_of, data)) if isinstance(data, list) else size
