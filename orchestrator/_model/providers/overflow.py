"""Recognises a provider's refusal of a prompt that is too long, and reads the sizes in it."""

import re
from dataclasses import dataclass

from pydantic_ai import exceptions

_PAYLOAD_TOO_LARGE, _TOO_MANY_REQUESTS = 413, 429
_LONGEST_ERROR = 4000
# pydantic-ai recognises most of these, but not from a gateway or from a user's own `Model`.
_WORDS = re.compile(
    r"context_length_exceeded|string_above_max_length|maximum context length"
    r"|exceeds? (?:the )?(?:available )?context (?:window|limit|size)"
    r"|(?:prompt|input) is too long|input tokens exceed"
    r"|exceeds the maximum number of tokens allowed",
    re.IGNORECASE,
)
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
    if not isinstance(error, exceptions.ModelAPIError):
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
