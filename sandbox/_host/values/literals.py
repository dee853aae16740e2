"""Decides which of a validation's problems are sure, for a value that is only partly known."""

from collections.abc import Callable
from typing import Any

from sandbox._host.base.errors import Mismatch
from sandbox._wire.messages import UNKNOWN
from sandbox._wire.pacing import pause


def has_unknown(value: Any) -> bool:
    pause()
    if isinstance(value, dict | list):
        return any(map(has_unknown, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and value == UNKNOWN


def check_known_parts(check: Callable[[Any], object], value: Any, name: str = "") -> None:
    """Run a check on a value of a `WrittenCall`, and ignore what its unknown parts may cause.

    Args:
        check: Raises `Mismatch`. What it demands of one part must not depend on another part.
        value: Plain data, in which `UNKNOWN` may stand for any part.
        name: What the path of each problem starts with.

    Raises:
        Mismatch: The value cannot fit, whatever its unknown parts turn out to be.
    """
    try:
        check(value)
    except Mismatch as mismatch:
        if sure := [problem for problem in mismatch.problems if _is_sure(problem, value)]:
            raise Mismatch([p._replace(location=(name, *p.location)) for p in sure]) from None


def _is_sure(problem: Mismatch.Problem, value: Any) -> bool:
    if problem.missing or problem.unexpected:
        return True
    for step in problem.location:
        try:
            value = value[step] if isinstance(value, dict | list) else value
        except (LookupError, TypeError):
            break
    return not has_unknown(value)
