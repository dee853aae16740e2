"""Checks the name of a sandbox's time zone."""

import difflib
import functools
from pathlib import Path

import tzdata


def check_timezone(name: object) -> str:
    """Return `name` if it is the IANA name of a time zone, as a sandbox's `timezone` must be.

    Args:
        name: A name such as `"Europe/Oslo"` or `"UTC"`.

    Raises:
        TypeError: It is not text.
        ValueError: No time zone has that name.
    """
    if not isinstance(name, str):
        raise TypeError(f'timezone must be a name such as "Europe/Oslo", not {type(name).__name__}')
    if name == "UTC" or name in _names():
        return name
    spellings = {each.rpartition("/")[2].lower(): each for each in sorted(_names())}
    spellings |= {each.lower(): each for each in sorted(_names())}
    # An offset gets no suggestion, because the sign in "Etc/GMT+2" is the opposite of the usual.
    is_offset = any(map(str.isdigit, name))
    close = [] if is_offset else difflib.get_close_matches(name[:100].lower(), spellings, 1, 0.8)
    advice = f"Did you mean {spellings[close[0]]!r}?" if close else "One is 'Europe/Oslo'."
    raise ValueError(f"{name[:100]!r} is not the IANA name of a time zone. {advice}")


@functools.cache
def _names() -> frozenset[str]:
    return frozenset(Path(tzdata.__file__).with_name("zones").read_text().split())
