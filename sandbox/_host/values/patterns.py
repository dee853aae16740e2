"""Matches a trusted regular expression against untrusted text, in a bounded time."""

import functools
import re
from collections.abc import Callable

from sandbox._wire import bounds
from sandbox._wire.pacing import pause
from sandbox._wire.text import sendable


def matches(pattern: str | re.Pattern[str], text: str) -> bool:
    """Say whether a pattern is found in a text, as `re.search` would, but without stalling.

    Args:
        pattern: As text, it is matched in linear time if it has no lookaround or backreference.
            Otherwise, or if it is compiled, it is matched by backtracking, for at most 50 ms.
        text: Where to look for it.

    Raises:
        ValueError: The text has over a million characters, or backtracking took too long.
    """
    if len(text) > bounds.MATCHED_TEXT:
        raise ValueError(
            f"text that must match a pattern may have {bounds.MATCHED_TEXT:,} characters"
        )
    pause()
    return _matcher(pattern)(sendable(text))


@functools.lru_cache(maxsize=1024)
def _matcher(pattern: str | re.Pattern[str]) -> Callable[[str], bool]:
    from pydantic_core import SchemaError, SchemaValidator, core_schema

    if not isinstance(pattern, str):
        return _backtracking(pattern.pattern, pattern.flags)
    try:
        # pydantic's own engine is Rust's `regex`, which never backtracks.
        return SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python
    except SchemaError:
        return _backtracking(pattern, 0)


def _backtracking(pattern: str, flags: int) -> Callable[[str], bool]:
    import regex  # it reads the patterns of `re`, and unlike `re` it can be given a timeout

    # The two libraries give their flags the same names, but not all the same numbers.
    own_flags = sum(getattr(regex, flag.name or "") for flag in re.RegexFlag(flags))
    compiled = regex.compile(pattern, own_flags)

    def search(text: str) -> bool:
        try:
            return compiled.search(text, timeout=bounds.SECONDS_TO_BACKTRACK) is not None
        except TimeoutError:
            raise ValueError(f"matching the pattern {pattern!r} took too long") from None

    return search
