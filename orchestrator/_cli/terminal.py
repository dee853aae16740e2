"""Writing to a terminal that must not be steered by what a snippet or a model says."""

import re
from typing import TextIO

_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]|\r(?!\n)")


def visible(text: str) -> str:
    """Spell out control characters. Inside a JSON string, the spelling means the same."""
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def write(text: str, stream: TextIO) -> None:
    if text:
        print(visible(text).removesuffix("\n"), file=stream, flush=True)
