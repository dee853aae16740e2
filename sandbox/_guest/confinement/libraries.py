"""Finds the files that installed packages may need after their guest has been confined."""

import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from importlib.machinery import all_suffixes

from sandbox._guest.requirements import brought_by

SYSTEM_DATA = ("/usr/share/fonts", "/usr/local/share/fonts", "/usr/share/zoneinfo")
_SYSTEM_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64")


def for_landlock(packages: list[str]) -> list[str]:
    """Return the folders that a guest with these packages may read by itself."""
    python = [sysconfig.get_path("stdlib"), *site.getsitepackages()]
    # An allowed package may live elsewhere, such as in an editable install.
    return [*_SYSTEM_LIBRARIES, *SYSTEM_DATA, *python, *of_packages(packages)]


def of_packages(packages: list[str]) -> Iterator[str]:
    """Yield the folders of these packages, and the folders or files of all that they require."""
    for name in packages:
        if module := sys.modules.get(top := name.partition(".")[0]):
            yield from getattr(module, "__path__", ())
        elif spec := importlib.util.find_spec(top):
            yield from spec.submodule_search_locations or ()
        for stem in brought_by(name).values():
            paths = (stem + suffix for suffix in ("", *all_suffixes()))
            yield from filter(os.path.exists, paths)
