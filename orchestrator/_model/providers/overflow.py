"""Recognises a provider's refusal of a prompt that is too long, and reads the sizes in it."""

import re
from dataclasses import dataclass

from pydantic_ai import exceptions

_PAYLOAD_TOO_LARGE, _TOO_MANY_REQUESTS = 413, 429
_LONGEST_ERROR = 4000
_WINDOW = (
    r"(?:context[ _](?:window|length|limit|size)|(?:model|prompt|sequence|input)[ _]len|n_ctx)"
)
_EXCESS = r"(?:exceed|overflow|too (?:long|large|many)|(?:longer|larger|greater|more) than|reached)"
_WORDS = re.compile(
    rf"{_EXCESS}.{{0,80}}?{_WINDOW}|{_WINDOW}.{{0,80}}?{_EXCESS}|max(?:imum)? {_WINDOW}"
    r"|(?:prompt|input)(?: is)? too (?:long|large)|input tokens exceed|string_above_max_length"
    r"|exceeds the maximum number of tokens allowed|exceeded model token limit"
    r"|reduce the length of the (?:messages|prompt|input)|range of input length"
    r"|`inputs` (?:tokens|must have less than)",
    re.IGNORECASE,
)
"""A word for the window beside a word for excess, or one of the few phrases that have neither.

pydantic-ai recognises some of these, but not from a gateway or from a user's own `Model`.
"""
_SIZES = [
    re.compile(pattern.replace("#", r"\d{1,12}"), re.IGNORECASE)
    for pattern in (
        # Anthropic
        r"too long: (?P<used>#) tokens > (?P<limit>#)",
        r"context limit: (?P<used>#) \+ (?P<reply>#) > (?P<limit>#)",
        # OpenAI, and the servers that speak its API
        r"length is (?P<limit>#) tokens.{0,80}\((?P<used>#) in the messages, (?P<reply>#) in the c",
        r"(?:length is|limit of) (?P<limit>#) tokens(?:.{0,40}resulted in (?P<used>#) tokens)?",
        # Google
        r"count (?:\((?P<used>#)\) )?exceeds the maximum number of tokens allowed \(?(?P<limit>#)",
        # Local servers
        r"n_prompt_tokens\W{1,4}(?P<used>#)\W{1,4}n_ctx\W{1,4}(?P<limit>#)",
        rf"{_WINDOW}(?:gth)?(?: of| is)?(?: only)?\W{{1,4}}(?P<limit>#)",
    )
]


@dataclass(frozen=True)
class Overflow:
    """What a provider said about a prompt that was too long."""

    limit: int | None = None
    """How many tokens a prompt may have."""
    used: int | None = None
    """How many tokens this one had."""
    in_bytes: bool = False
    """Whether it was the size of the request's body that was refused."""


def overflow_in(error: BaseException | None) -> Overflow | None:
    """Return `None` unless a shorter prompt could get past this error."""
    if isinstance(error, BaseExceptionGroup):  # from a `FallbackModel`, where one model is enough
        found = filter(None, map(overflow_in, error.exceptions))
        return max(found, key=lambda overflow: overflow.limit or 0, default=None)
    if not isinstance(error, exceptions.ModelAPIError | exceptions.UnexpectedModelBehavior):
        return None
    status = getattr(error, "status_code", None)
    if status == _TOO_MANY_REQUESTS:  # a limit on tokens per minute can have much the same words
        return None
    text = str(error)[:_LONGEST_ERROR]
    if isinstance(error, exceptions.ModelContextWindowExceededError) or _WORDS.search(text):
        return _with_sizes(text)
    return Overflow(in_bytes=True) if status == _PAYLOAD_TOO_LARGE else None


def _with_sizes(text: str) -> Overflow:
    for pattern in _SIZES:
        if match := pattern.search(text):
            sizes = {name: int(digits) for name, digits in match.groupdict().items() if digits}
            return Overflow(max(sizes["limit"] - sizes.get("reply", 0), 1), sizes.get("used"))
    return Overflow()
