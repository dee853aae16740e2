"""Says quickly whether a value is small, however large it is."""

from typing import Any

_CHARACTERS_PER_ELEMENT = 10
_BITS_PER_ELEMENT = 14


def is_small(value: Any) -> bool:
    """A small value has up to 1,000 elements, or 10,000 characters, or 14,000 bits."""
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
        if elements < 0:
            return False
    return True
