"""Finds the modules that come with an allowed package, from the metadata of what is installed."""

import functools
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from importlib.metadata import Distribution

_TOP_LEVEL = r"(?m)^(_?[A-Za-z]\w*)(?:/|\.py,|\.[^/,]*so,)"
_FOR_AN_EXTRA = r";.*\bextra\b"
_NAME = r"[\w.-]*"


@functools.cache
def brought_by(module: str) -> dict[str, str]:
    """Return the other modules of a module's distribution, and those of all that it requires.

    Each name comes with the module's folder. Optional extras are left out, and so is the standard
    library. Call this first in the fork server, which can read the metadata.
    """
    top = module.partition(".")[0]
    if top in sys.stdlib_module_names:
        return {}
    from importlib import metadata  # slow to import

    waiting = [each for each in metadata.distributions() if _provides(each, module)]
    found, seen = {}, {""}
    while waiting:
        distribution = waiting.pop()
        for name in _modules_of(distribution) - {top} - sys.stdlib_module_names:
            found[name] = str(distribution.locate_file(name))
        for name in set(_requirements_of(distribution)) - seen:
            seen.add(name)
            with suppress(metadata.PackageNotFoundError):  # it is for another platform
                waiting.append(metadata.distribution(name))
    return found


def _provides(distribution: "Distribution", module: str) -> bool:
    if not (files := distribution.read_text("RECORD")):
        return module.partition(".")[0] in _modules_of(distribution)
    # The whole name counts, because many distributions can share a namespace such as `google`.
    files, path = f"\n{files}", module.replace(".", "/")
    return f"\n{path}/" in files or f"\n{path}." in files


def _modules_of(distribution: "Distribution") -> set[str]:
    if files := distribution.read_text("RECORD"):
        return set(re.findall(_TOP_LEVEL, files))
    # A system's package manager leaves out the list of files.
    return set(filter(str.isidentifier, (distribution.read_text("top_level.txt") or "").split()))


def _requirements_of(distribution: "Distribution") -> Iterator[str]:
    for requirement in distribution.requires or ():
        if not re.search(_FOR_AN_EXTRA, requirement) and (name := re.match(_NAME, requirement)):
            yield name[0]
