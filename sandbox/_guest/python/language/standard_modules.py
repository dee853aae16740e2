"""Which of the standard library's modules a snippet may import, and which are loaded in advance."""

import importlib
import io
import os
import sys
import zoneinfo
from contextlib import suppress
from pathlib import Path

import tzdata

from sandbox._wire.folders import opened_folder

_PRELOADED = (
    *("__future__", "abc", "array", "ast", "asyncio", "base64", "binascii", "bisect", "calendar"),
    *("cmath", "codecs", "collections", "collections.abc", "concurrent.futures", "contextlib"),
    *("copy", "csv", "dataclasses", "datetime", "decimal", "difflib", "enum", "fnmatch"),
    *("fractions", "functools", "hashlib", "heapq", "io", "ipaddress", "itertools", "json"),
    *("json.decoder", "json.encoder", "keyword", "math", "numbers", "operator", "pprint", "queue"),
    *("random", "re", "reprlib", "statistics", "string", "struct", "textwrap", "time", "types"),
    *("typing", "unicodedata", "urllib.parse", "uuid", "warnings", "weakref", "zlib", "zoneinfo"),
)
"""The fork server loads these, so that importing one takes a guest no time."""
COMMON = (
    *_PRELOADED,
    *("argparse", "colorsys", "configparser", "doctest", "glob", "graphlib", "gzip", "hmac"),
    *("html", "inspect", "logging", "os", "pathlib", "pickle", "secrets", "shlex", "shutil"),
    *("sqlite3", "sys", "tempfile", "timeit", "tomllib", "traceback", "unittest", "zipfile"),
)
"""A snippet that uses one of these names without defining it has probably forgotten an import."""
IMPLIED = {"email": "email.utils", "html": "html.parser", "xml": "xml.etree.ElementTree"}
"""The part of each package that a snippet can use once it has imported the package itself."""

# The host can hand a guest only modules that are written in Python. These are the native ones that
# such modules need, in some version of Python.
_NATIVE = (
    *("_bz2", "_contextvars", "_lsprof", "_lzma", "_pickle", "_posixsubprocess", "_socket"),
    *("_sqlite3", "_zstd", "_math_integer", "audioop", "fcntl", "pyexpat", "select", "termios"),
    *("_multibytecodec", "_codecs_cn", "_codecs_hk", "_codecs_iso2022", "_codecs_jp"),
    *("_codecs_kr", "_codecs_tw", "_elementtree", "_hmac"),
)
# Functions that snippets often call import these when they are first used.
_LOADED_LATE = ("_strptime", "copyreg", "encodings.ascii", "encodings.latin_1", "locale")

_REFUSED = {
    "There is no network.": (
        *("asynchat", "asyncore", "ftplib", "http.client", "http.server", "imaplib", "nis"),
        *("nntplib", "poplib", "smtpd", "smtplib", "socket", "socketserver", "ssl", "telnetlib"),
        *("urllib.request", "urllib.robotparser", "wsgiref.simple_server", "xmlrpc.server"),
    ),
    "A snippet cannot start a process.": (
        *("ensurepip", "multiprocessing", "pipes", "posixsubprocess", "pty", "subprocess", "venv"),
        *("asyncio.subprocess", "concurrent.futures.process", "concurrent.interpreters"),
    ),
    "There is no screen or terminal.": (
        *("antigravity", "curses", "idlelib", "ossaudiodev", "readline", "tkinter", "tty"),
        *("turtle", "turtledemo", "webbrowser"),
    ),
    "It works directly on the operating system.": (
        *("crypt", "ctypes", "fcntl", "grp", "mmap", "posix", "pwd", "resource", "select"),
        *("selectors", "spwd", "syslog", "termios"),
    ),
}
_REASONS = {name: reason for reason, names in _REFUSED.items() for name in names}


def is_standard(name: str) -> bool:
    """Say whether `name` is in the standard library, or is the snippet's own module."""
    return name.partition(".")[0] in sys.stdlib_module_names or name == "__main__"


def reason_to_refuse(name: str) -> str | None:
    name = name.removeprefix("_")  # a native module, such as _socket, goes with its public one
    while name and name not in _REASONS:
        name = name.rpartition(".")[0]
    return _REASONS.get(name)


def preload() -> None:
    # From Python 3.15 on, `lazy import` would put off loading a module until after the fork.
    set_lazy_filter = getattr(sys, "set_lazy_imports_filter", lambda _: None)
    set_lazy_filter(lambda *_: False)
    for name in _PRELOADED:
        importlib.import_module(name)
    for name in (*_NATIVE, *_LOADED_LATE):
        with suppress(ImportError):  # some exist only in other versions, or on other platforms
            importlib.import_module(name)
    set_lazy_filter(None)
    _preload_time_zones()


def _preload_time_zones() -> None:
    """Load every time zone and make zoneinfo read them from memory, as a guest has no files."""
    package = Path(tzdata.__file__).parent
    names = (package / "zones").read_text().split()
    zones = {}
    with opened_folder(f"{package}/zoneinfo") as folder:
        for name in names:  # a file object would take twice as long
            file = os.open(name, os.O_RDONLY, dir_fd=folder)
            zones[name] = os.read(file, os.fstat(file).st_size)
            os.close(file)

    def load(key: str) -> io.BytesIO:
        if key not in zones:
            raise zoneinfo.ZoneInfoNotFoundError(f"No time zone found with key {key}")
        return io.BytesIO(zones[key])

    zoneinfo.reset_tzpath(())
    vars(sys.modules["zoneinfo._common"])["load_tzdata"] = load
    vars(zoneinfo)["available_timezones"] = lambda: set(zones)
