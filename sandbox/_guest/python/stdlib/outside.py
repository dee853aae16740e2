"""Makes the standard library's functions that need the outside raise an error that says so.

The kernel refuses them anyway. But its error does not say why, and many functions hide that error
and give a wrong answer: `os.path.exists` says no, `glob` finds nothing and `os.getuid` returns -1.
"""

import concurrent.futures
import errno
import importlib
import linecache
import os
import re
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

from sandbox._guest.channel import Channel
from sandbox._guest.python.concurrency.stand_ins import stand_in
from sandbox._guest.python.language.policy import STOP_IF_HALTED, Refusal
from sandbox._wire.folders import landlock_version
from sandbox._wire.forking import GuestConfig

NO_FILES = (
    "This sandbox has no files; io.StringIO holds text in memory. "
    "The host can give it a working folder with files=."
)
_NO_FILES_ON_THIS_KERNEL = (
    "This sandbox has no files, and can have none because this machine's kernel has no Landlock. "
    "io.StringIO and io.BytesIO hold data in memory."
)
_NO_LANDLOCK = (
    "This machine's kernel has no Landlock, so a package cannot start a thread, and its native "
    "code cannot open a file."
)
_NEEDS_LANDLOCK = (
    "(?i)not permitted|(start|spawn|launch|create).{0,20} thread|locate.{0,20} timezone"
)
_NO_PROCESSES = "A snippet cannot start or signal a process."
_NO_THREADS = (
    "A snippet cannot start a thread. To run functions side by side, use parallel_map(fn, items) "
    "or concurrent.futures.ThreadPoolExecutor."
)
_NO_TIMERS = "A snippet gets no signals. Compare time.monotonic() with a deadline."
_NO_INSTALLING = "Only the host can add a package: it installs it, and names it in allow_imports."
_NO_SYSTEM = "A snippet cannot see the machine's users, processes or settings."
_NEEDS_A_FOLDER = ("No usable temporary directory", "into a non-existent directory")
"""What tempfile and pandas say when the kernel refuses them every folder."""
_CAUSES_SEARCHED = 5


class OutsideRefusal(Refusal, PermissionError):
    """It is a `PermissionError`, so that code handles it as it would the kernel's own refusal."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.errno = errno.EPERM


class _NoProcessPool(concurrent.futures.Executor):
    def __init__(self, *args: object, **kwargs: object) -> None:
        raise OutsideRefusal(
            "A snippet cannot start a process or another interpreter. Use ThreadPoolExecutor."
        )


def _always(*args: object, **kwargs: object) -> bool:
    return True


def _names_a_file(file: object = None, *args: object, **kwargs: object) -> bool:
    return not isinstance(file, int)


def _names_a_database(database: object = "", *args: object, **kwargs: object) -> bool:
    return bool(database) and ":memory:" not in str(database) and "mode=memory" not in str(database)


def _is_not_in_memory(filename: str, *args: object, **kwargs: object) -> bool:
    return filename not in linecache.cache and not filename.startswith("<")


def _is_not_a_stream(filename: object) -> bool:
    return not hasattr(filename, "read")


def _names_a_time_zone() -> bool:
    zone = os.environ.get("TZ", "UTC")
    return zone not in ("", "UTC", "GMT") and not any(map(str.isdigit, zone))


def _lacks_a_package(error: BaseException | None) -> bool:
    """Say whether an error comes from a missing package, which pandas reports in its own words."""
    for _ in range(_CAUSES_SEARCHED):
        if isinstance(error, ModuleNotFoundError) and error.name and "." not in error.name:
            return error.name not in sys.stdlib_module_names
        error = error and (error.__cause__ or error.__context__)
    return False


class _Guard(NamedTuple):
    module: str
    functions: str
    """Their names, with spaces between them. Those that this version lacks are skipped."""
    reason: str
    system_calls: bool = False
    """Whether libraries are refused too. Otherwise they get the answer that they can cope with."""
    applies: Callable[..., bool] = _always


_GUARDS = (
    _Guard("builtins", "open", NO_FILES, system_calls=True, applies=_names_a_file),
    _Guard("io", "open", NO_FILES, system_calls=True, applies=_names_a_file),
    _Guard(
        "os",
        "chdir chmod chown link listdir lstat mkdir mkfifo mknod open readlink remove rename "
        "replace rmdir scandir stat statvfs symlink truncate unlink utime",
        NO_FILES,
        system_calls=True,
    ),
    _Guard("os", "access fwalk walk", NO_FILES),
    _Guard("os.path", "exists isdir isfile islink ismount lexists", NO_FILES),
    _Guard(
        "pathlib",
        "Path.exists Path.glob Path.is_dir Path.is_file Path.is_mount Path.is_symlink "
        "Path.is_block_device Path.is_char_device Path.is_fifo Path.is_socket Path.rglob Path.walk",
        NO_FILES,
    ),
    _Guard("glob", "glob iglob", NO_FILES),
    _Guard("shutil", "rmtree", NO_FILES),
    _Guard("tempfile", "_get_default_tempdir", NO_FILES, system_calls=True),
    _Guard("configparser", "RawConfigParser.read", NO_FILES),
    _Guard("linecache", "getline getlines", NO_FILES, applies=_is_not_in_memory),
    _Guard("dbm", "whichdb", NO_FILES),
    _Guard("importlib.metadata", "distributions entry_points metadata version", NO_FILES),
    _Guard("pkgutil", "iter_modules walk_packages", NO_FILES),
    _Guard("zipfile", "is_zipfile", NO_FILES, applies=_is_not_a_stream),
    _Guard("sqlite3", "connect", NO_FILES, system_calls=True, applies=_names_a_database),
    _Guard(
        "os",
        "execv execve fork forkpty kill killpg popen posix_spawn posix_spawnp system",
        _NO_PROCESSES,
        system_calls=True,
    ),
    _Guard("os", "_exit abort", "Use sys.exit()."),
    _Guard("shutil", "which", _NO_PROCESSES),
    _Guard("_thread", "start_new_thread", _NO_THREADS),
    _Guard("threading", "Thread.start", _NO_THREADS),
    _Guard("signal", "alarm pause raise_signal setitimer", _NO_TIMERS),
    _Guard(
        "os",
        "getegid geteuid getgid getgroups getloadavg getlogin getpgrp getppid getuid times umask",
        _NO_SYSTEM,
    ),
    _Guard("getpass", "getuser", _NO_SYSTEM),
    _Guard("time", "tzset", "Use zoneinfo.ZoneInfo for a time zone.", applies=_names_a_time_zone),
)


class Outside:
    def __init__(self, channel: Channel, config: GuestConfig) -> None:
        """A module that is allowed by name is left as it is, and only the kernel restricts it."""
        allowed, has_folder, has_threads = config.imports, config.folder, config.threads
        can_have_folder = config.isolation == "process" or landlock_version()
        self._no_files = NO_FILES if can_have_folder else _NO_FILES_ON_THIS_KERNEL
        self._lacks_landlock = config.lacks_landlock
        self._channel = channel
        self._allowed = allowed
        self._has_folder = has_folder
        self._waiting = [
            guard
            for guard in _GUARDS
            if guard.module.partition(".")[0] not in allowed
            and not (has_folder and guard.reason == NO_FILES)
            and not (has_threads and guard.reason == _NO_THREADS)
        ]
        if config.packages:  # a package may load it in the middle of a call, too late to be guarded
            importlib.import_module("mimetypes")
        if "os" not in allowed:
            self._describe_the_process()
        if not any(name.partition(".")[0] == "concurrent" for name in allowed):
            pools = {"ProcessPoolExecutor", "InterpreterPoolExecutor"}
            pools.intersection_update(concurrent.futures.__all__)
            stand_in(concurrent.futures, **dict.fromkeys(pools, _NoProcessPool))

    def guard_loaded_modules(self) -> None:
        if mimetypes := sys.modules.get("mimetypes"):
            # It would find the machine's tables of types, and then fail to open them.
            vars(mimetypes)["knownfiles"] = []
        for guard in [guard for guard in self._waiting if guard.module in sys.modules]:
            self._waiting.remove(guard)
            for path in guard.functions.split():
                class_name, _, name = path.rpartition(".")
                module = sys.modules[guard.module]
                owner = getattr(module, class_name) if class_name else module
                if function := getattr(owner, name, None):
                    setattr(owner, name, self._guarded(function, path, guard))

    def advice(self, error: BaseException, text: str) -> str:
        """Return a sentence to follow an error that came from the kernel's refusal, or nothing."""
        if type(error) is EOFError and str(error) == "EOF when reading a line":
            return ". A snippet's standard input is empty, because nobody is at a keyboard."
        is_about_a_file = type(error) is PermissionError and error.filename
        if (
            is_about_a_file or any(words in text for words in _NEEDS_A_FOLDER)
        ) and not self._has_folder:
            return f". {self._no_files}"
        if self._lacks_landlock and re.search(_NEEDS_LANDLOCK, text):
            return f"\n{_NO_LANDLOCK}"
        if type(error) is PermissionError and error.errno == errno.EPERM:
            return ". The sandbox does not allow this system call."
        if isinstance(error, ImportError) and _lacks_a_package(error):
            return f"\n{_NO_INSTALLING}"
        return ""

    def _guarded(self, function: Callable[..., Any], name: str, guard: _Guard) -> object:
        # An allowed module may have a use for a system call, where the kernel lets it through.
        for_libraries = guard.system_calls and not self._allowed
        if name == "_get_default_tempdir":  # every function of tempfile starts with this
            name = guard.module
        else:
            name = f"{guard.module}.{name}()".removeprefix("builtins.")

        reason = self._no_files if guard.reason == NO_FILES else guard.reason

        @wraps(function)
        def guarded(*args: object, **kwargs: object) -> Any:
            if (
                self._channel.connected
                and (for_libraries or STOP_IF_HALTED in sys._getframe(1).f_builtins)
                and guard.applies(*args, **kwargs)
            ):
                raise OutsideRefusal(f"{name} is not available. {reason}")
            return function(*args, **kwargs)

        return guarded

    def _describe_the_process(self) -> None:
        """Answer the harmless questions that ordinary code asks, as the kernel will not."""
        system, _, *rest = os.uname()
        uname = os.uname_result((system, "sandbox", *rest))
        vars(os).update(uname=lambda: uname, cpu_count=lambda: 1)
        if not self._has_folder:
            vars(os).update(getcwd=lambda: "/", getcwdb=lambda: b"/")
        if hasattr(os, "process_cpu_count"):
            vars(os)["process_cpu_count"] = os.cpu_count
        if platform := sys.modules.get("platform"):
            vars(platform)["_uname_cache"] = None  # it holds the machine's name
