"""Checks optional libraries, which a user may have installed without the extra that bounds them."""

import functools
import importlib.util
import re
from collections.abc import Iterator

_DISTRIBUTION = "sandboxed-orchestrator"
_REQUIREMENT = re.compile(
    r"(?P<name>[\w.-]+)(\[(?P<extras>.*?)\])?([^;]*>=(?P<lowest>[\d.]+))?[^;]*"
    r";\s*extra == .(?P<extra>[\w-]+)."
)
_RELEASE = re.compile(r"[\d.]*")


def extra_problem(extra: str, purpose: str, *modules: str) -> str | None:
    """Say which library of one of this package's extras is missing or too old, if any is.

    Args:
        extra: The name of the extra, such as `"data"`.
        purpose: What needs the libraries. The message begins with it.
        *modules: The modules that must be installed.

    Returns:
        A message that names the fix, or `None`.
    """
    fix = f'Install this package\'s "{extra}" extra.'
    if missing := [name for name in modules if not importlib.util.find_spec(name)]:
        return f"{purpose} needs a library that is missing: {', '.join(missing)}. {fix}"
    if too_old := _too_old(extra):
        return f"{purpose} needs {too_old}. {fix}"
    return None


@functools.cache
def _too_old(extra: str) -> str:
    return "; ".join(_below_their_bounds(_DISTRIBUTION, extra))


def _below_their_bounds(distribution: str, extra: str) -> Iterator[str]:
    from importlib import metadata  # slow to import

    try:
        requirements = metadata.requires(distribution) or ()
    except metadata.PackageNotFoundError:  # a checkout that is not installed has no bounds to read
        return
    for needed in filter(None, map(_REQUIREMENT.fullmatch, requirements)):
        if needed["extra"] != extra:
            continue
        name, lowest = needed["name"], needed["lowest"]
        try:
            found = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
        if found and lowest and _release(found) < _release(lowest):
            yield f"{name} {lowest} or later, and {found} is installed"
        for inner in needed["extras"].split(",") if needed["extras"] else ():
            yield from _below_their_bounds(name, inner)


def _release(version: str) -> list[int]:
    """Return a version's numbers, so that 2.1 equals 2.1.0 and a candidate counts as a release."""
    numbers = [int(part) for part in _RELEASE.findall(version)[0].split(".") if part]
    return numbers + [0] * (4 - len(numbers))
