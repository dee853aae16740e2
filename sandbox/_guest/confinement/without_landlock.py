"""Prepares packages for a guest that can neither open a file nor start a thread.

That is a guest on a kernel without Landlock. The host reads packages' Python modules and data files
for it. What native code would open or start by itself is done here, before the guest is confined.
"""

import ctypes
import errno
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from sandbox._guest.confinement import libc, libraries

_OPTIONAL_FOR_PANDAS = ("jinja2", "matplotlib", "openpyxl", "scipy", "tabulate", "xlsxwriter")
"""What a DataFrame's own methods import, such as `plot`, `to_excel` and `interpolate`."""


def prepare(packages: list[str]) -> tuple[str, ...]:
    """In the fork server, load what a guest could not. Return what the host is to read for it."""
    if "pandas" in sys.modules:
        packages = [*packages, *filter(importlib.util.find_spec, _OPTIONAL_FOR_PANDAS)]
    code = {*libraries.of_packages(packages), *(p for p in sys.path if p.endswith("/lib-dynload"))}
    if any(Path(path).name == "matplotlib" for path in code):
        with suppress(ImportError):  # it needs a folder for its caches, and looks for its version
            _ = importlib.import_module("matplotlib").__version__
    if "pyarrow" in sys.modules:
        importlib.import_module("pyarrow.csv")
        sys.modules["pyarrow"].enable_signal_handlers(False)  # they take a pipe and a thread
    for module in _native_modules(sorted(code)):
        # This imports nothing. But a guest then can, as glibc knows a mapped library by its path.
        with suppress(OSError):  # it needs a library that this machine lacks
            ctypes.CDLL(module, sys.getdlopenflags())
    return (*sorted(code), *libraries.SYSTEM_DATA)


def _native_modules(paths: Iterable[str]) -> Iterator[str]:
    for path in paths:
        if path.endswith(tuple(EXTENSION_SUFFIXES)):
            yield path
        else:
            found = sorted(Path(path).rglob("*.so"))
            yield from (str(each) for each in found if not _is_plain_library(each.name))


def _is_plain_library(name: str) -> bool:
    """A module that needs such a library loads it. Others, such as those for a GPU, are large."""
    return name.startswith("lib") and name.count(".") == 1


def start_threads() -> None:
    """In a new guest, start the one thread of each of Arrow's two pools, which then stay.

    Arrow needs them to read Parquet or to group a table, and would wait for them for ever.
    """
    if not (pyarrow := sys.modules.get("pyarrow")):
        return
    for has_pool_for_computing in (False, True):  # the pool for input is used in either case
        if not libc.can_start_a_thread():
            raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))
        options = pyarrow.csv.ReadOptions(use_threads=has_pool_for_computing)
        pyarrow.csv.read_csv(pyarrow.BufferReader(b"n\n1\n"), options)
