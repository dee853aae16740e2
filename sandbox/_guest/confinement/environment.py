"""Sets up the libraries that a fork server loads, so that they work once a guest is confined."""

import ctypes
import importlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import tzdata

from sandbox._guest.confinement import libc, old_landlock
from sandbox._guest.confinement.os_functions import wrap
from sandbox._wire.bounds import MB
from sandbox._wire.dataframes import pandas_internals
from sandbox._wire.forking import GuestConfig

_VARIABLES = {
    "TZ": "UTC0",
    # Numeric libraries start threads on import unless told not to, and a fork has only one.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
}
_JEMALLOC = "background_thread:false,narenas:1,retain:false,dirty_decay_ms:0,muzzy_decay_ms:0"
_VARIABLES_FOR_PACKAGES = {
    "ARROW_IO_THREADS": "1",
    "POLARS_MAX_THREADS": "1",
    "RAYON_NUM_THREADS": "1",
    "JOBLIB_MULTIPROCESSING": "0",
    # Left to themselves, these allocators reserve gigabytes, which would count as used.
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "JE_ARROW_MALLOC_CONF": _JEMALLOC,
    "_RJEM_MALLOC_CONF": _JEMALLOC,
    # A scan takes ten times as long if each buffer goes back to the kernel at once.
    "DUCKDB_JE_MALLOC_CONF": f"{_JEMALLOC},dirty_decay_ms:100",
    # DuckDB asks the Slurm scheduler what it may use, before it tries files that it cannot read.
    "SLURM_CPUS_ON_NODE": "1",
    "MPLBACKEND": "agg",
}
_HAS_GLIBC = hasattr(ctypes.CDLL(None), "gnu_get_libc_version")
_M_ARENA_MAX = -8
_THREAD_STACK = 2 * MB
_BLAS_MODULES = {"numpy": "numpy.linalg", "scipy": "scipy.linalg"}
_LOADED_AT_FIRST_USE = {
    ("matplotlib",): "matplotlib.backends.backend_agg",
    ("pandas", "matplotlib"): pandas_internals.PLOTTING_MODULE,
    ("plotly",): "plotly.graph_objects",
    ("pandas", "pyarrow"): "pyarrow.pandas_compat",
}
"""Modules that nearly every guest with these packages would otherwise have to load for itself."""
folders: list[str] = []
"""The paths of a guest's working folder and temporary folder, if it has them."""


@contextmanager
def loading(config: GuestConfig) -> Iterator[None]:
    """Prepare for the block, which imports the modules, and afterwards load what guests cannot."""
    os.environ.clear()
    variables = _VARIABLES | (_VARIABLES_FOR_PACKAGES if config.packages else {})
    os.environ.update(variables)
    time.tzset()
    if config.folder and config.language == "python" and config.isolation == "kernel":
        _ignore_changes_to_metadata()
        old_landlock.adapt_python()
    if config.folder or config.packages:
        import tempfile
    if config.packages:
        _keep_threads_small()
        # The server was started in a folder that goes when the host does.
        with tempfile.TemporaryDirectory(dir=".") as caches:
            os.environ["MPLCONFIGDIR"] = os.path.realpath(caches)
            yield
            _finish_loading_packages()
    else:
        yield
    # Snippets do not see these. Native code reads them from the C library, which keeps them.
    os.environ.pop("MPLCONFIGDIR", None)
    for name, value in variables.items():
        os.environ.pop(name, None)
        os.putenv(name, value)


def describe_guest(work: str, temporary: str, memory: int) -> None:
    """Tell a new guest's libraries where they may write, and how much memory there is."""
    memory = memory or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    os.putenv("SLURM_MEM_PER_NODE", str(memory // MB))
    folders[:] = work, temporary
    for name in ("TMPDIR", "HOME"):
        os.putenv(name, temporary)
    if tempfile := sys.modules.get("tempfile"):
        vars(tempfile)["tempdir"] = temporary
    # Python remembers the folders that it has listed. A guest that can see them, but may not read
    # them, must find them empty, so that it asks the host for a module.
    sys.path_importer_cache.clear()


def set_time_zone(name: str) -> None:
    """Load a zone's rules before a guest is confined. The C library keeps them while TZ stays."""
    if name == "UTC":
        return
    folder = Path(tzdata.__file__).with_name("zoneinfo")
    # DuckDB reads TZ too, and takes only a name. Only glibc can be told where to look that up.
    os.putenv("TZ", name if _HAS_GLIBC else f":{folder / name}")
    os.putenv("TZDIR", folder)
    time.tzset()
    os.unsetenv("TZDIR")  # Arrow cannot read files in this compact form


def _keep_threads_small() -> None:
    """A thread's stack and its arena count towards the memory limit, even while they are empty."""
    if sys.platform == "linux":
        c, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(128)
        c.pthread_attr_init(attributes)
        c.pthread_attr_setstacksize(attributes, ctypes.c_size_t(_THREAD_STACK))
        c.pthread_setattr_default_np(attributes)
        if hasattr(c, "mallopt"):  # musl has no arenas
            libc.call("mallopt", _M_ARENA_MAX, 1)


def _finish_loading_packages() -> None:
    if "matplotlib" in sys.modules:
        # This lists the machine's fonts, which takes a process and can take seconds.
        pyplot = importlib.import_module("matplotlib.pyplot")
        # The first axes fill many caches. Nothing is drawn, because that would leave fonts open.
        pyplot.Figure().subplots()
    for packages, module in _LOADED_AT_FIRST_USE.items():
        if sys.modules.keys() >= set(packages):
            with suppress(ImportError):  # another version may not have it
                importlib.import_module(module)
    # Each copy of OpenBLAS reserves a large buffer at its first use, and exits if it cannot.
    for package, module in _BLAS_MODULES.items():
        if package in sys.modules:
            importlib.import_module(module).cholesky([[2.0, 1.0], [1.0, 2.0]])


def _ignore_changes_to_metadata() -> None:
    """Let `shutil.copy` and the like succeed in the folder, without setting modes or times.

    Landlock does not check the paths of those calls, so the kernel has to refuse them everywhere.
    """
    for name in ("chmod", "utime"):
        wrap(name, _do_nothing_in_the_folder)


def _do_nothing_in_the_folder(
    change: Callable[..., None], /, path: Any, *args: Any, **options: Any
) -> None:
    if isinstance(path, int) or not _is_in_the_folder(path):
        return change(path, *args, **options)
    os.stat(path, dir_fd=options.get("dir_fd"))
    return None


def _is_in_the_folder(path: Any) -> bool:
    whole = os.path.realpath(os.fsdecode(path)) + os.sep
    return whole.startswith(tuple(folder + os.sep for folder in folders))
