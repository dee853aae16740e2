"""The modules that a snippet may import.

They are all loaded before the fork, because a confined guest normally cannot open any file.
"""

import encodings
import importlib
import io
import operator
import pkgutil
import sys
import zoneinfo
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import tzdata

from sandbox._guest import hints
from sandbox._guest.python.library import check_attribute
from sandbox._guest.python.policy import Refusal
from sandbox._wire.messages import Interface

STANDARD = (
    *("__future__", "abc", "array", "ast", "base64", "binascii", "bisect", "calendar", "cmath"),
    *("codecs", "collections", "collections.abc", "colorsys", "contextlib", "copy", "csv"),
    *("dataclasses", "datetime", "decimal", "difflib", "enum", "fnmatch", "fractions"),
    *("functools", "graphlib", "hashlib", "heapq", "hmac", "html", "html.entities", "html.parser"),
    *("io", "ipaddress", "itertools", "json", "keyword", "math", "numbers", "operator", "pprint"),
    *("queue", "random", "re", "reprlib", "secrets", "shlex", "statistics", "string", "struct"),
    *("textwrap", "time", "tomllib", "types", "typing", "unicodedata", "urllib.parse", "uuid"),
    *("configparser", "email.utils", "gzip", "json.decoder", "json.encoder"),
    *("warnings", "weakref", "xml.etree.ElementTree", "zlib", "zoneinfo"),
)
_OFTEN_FROM = ("collections", "dataclasses", "itertools", "functools", "typing", "math", "datetime")
# Modules that the standard ones import inside their functions, in some versions of Python.
_LOADED_LATE = (
    *("_ast_unparse", "_colorize", "_pylong", "_strptime", "copyreg", "email.charset", "locale"),
    *("pyexpat", "stringprep"),
)
_WITHHELD = {
    "io": {"open", "open_code", "FileIO"},
    "codecs": {"open"},
    "gzip": {"open"},
    "types": {"CodeType", "FrameType"},
}


class ImportRefusal(Refusal, ImportError):
    """A refused import. It is an `ImportError`, so that a snippet's fallback for one still runs."""


class Importer:
    """The `__import__` function that snippets use."""

    def __init__(self, allowed: Sequence[str]) -> None:
        self.interface = Interface()
        self.used = False
        self._allowed = allowed
        _import_standard()
        _preload_time_zones()
        for name in allowed:
            _import_allowed(name)
        self._views = _public_views()

    def __call__(
        self,
        name: str,
        globals: object = None,
        locals: object = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType | None:
        if isinstance(fromlist, list):
            # Only C code passes a list, when it imports a helper module as strptime does. It then
            # takes the module from sys.modules, so nothing needs to be returned.
            importlib.import_module(name)
            return None
        self.used = True
        if level == 0 and any(f"{name}.".startswith(f"{allowed}.") for allowed in self._allowed):
            return __import__(name, fromlist=fromlist or ())
        if level == 0 and name in self._views:
            return self._views[name if fromlist else name.partition(".")[0]]
        raise ImportRefusal(self._refusal(name, fromlist or ()))

    def statement_for(self, name: str) -> str | None:
        """Return the import statement that defines `name`, if it is a commonly forgotten one."""
        if name in self._views or name in self._allowed:
            return f"import {name}"
        modules = (module for module in _OFTEN_FROM if hasattr(self._views[module], name))
        return next((f"from {module} import {name}" for module in modules), None)

    def _refusal(self, name: str, wanted: Sequence[str]) -> str:
        for candidate in (name, *wanted):
            if hint := hints.needs_no_import(candidate, self.interface):
                return hint
        allowed = sorted({*STANDARD, *self._allowed} - {"__future__"})
        return f"'{name}' cannot be imported in the sandbox. These can: {', '.join(allowed)}."


def _import_standard() -> None:
    # From Python 3.15 on, `lazy import` would put off loading a module until after the fork.
    set_lazy_filter = getattr(sys, "set_lazy_imports_filter", lambda _: None)
    set_lazy_filter(lambda *_: False)
    for name in STANDARD:
        importlib.import_module(name)
    for name in (*_LOADED_LATE, *_codecs()):
        with suppress(ImportError):  # some exist only in other versions, or on other platforms
            importlib.import_module(name)
    set_lazy_filter(None)


def _codecs() -> list[str]:
    return [f"encodings.{codec.name}" for codec in pkgutil.iter_modules(encodings.__path__)]


def _import_allowed(name: str) -> None:
    try:
        importlib.import_module(name)
    except Exception as error:
        raise ImportError(
            f"allow_imports names '{name}', which cannot be imported ({error}). "
            "Install it, or take it off the list."
        ) from error


def _preload_time_zones() -> None:
    """Load every time zone and make zoneinfo read them from memory, as a guest has no files."""
    package = Path(tzdata.__file__).parent
    names = (package / "zones").read_text().split()
    zones = {}
    for name in names:
        with io.FileIO(f"{package}/zoneinfo/{name}") as file:
            zones[name] = file.readall()

    def load(key: str) -> io.BytesIO:
        if key not in zones:
            raise zoneinfo.ZoneInfoNotFoundError(f"No time zone found with key {key}")
        return io.BytesIO(zones[key])

    zoneinfo.reset_tzpath(())
    vars(sys.modules["zoneinfo._common"])["load_tzdata"] = load
    vars(zoneinfo)["available_timezones"] = lambda: set(zones)


def _public_views() -> dict[str, ModuleType]:
    """Copy the standard modules without their private names, or imports such as `os` and `sys`."""
    views: dict[str, ModuleType] = {}
    for name in STANDARD:
        parts = name.split(".")
        for end in range(1, len(parts) + 1):
            path = ".".join(parts[:end])
            if path not in views:
                views[path] = _public_view(path)
            if end > 1:
                setattr(views[".".join(parts[: end - 1])], parts[end - 1], views[path])
    vars(views["operator"]).update(
        attrgetter=_checking(operator.attrgetter, names=slice(None)),
        methodcaller=_checking(operator.methodcaller, names=slice(1)),
    )
    return views


def _public_view(name: str) -> ModuleType:
    module = sys.modules[name]
    view = ModuleType(name, module.__doc__)
    for attribute, value in vars(module).items():
        hidden = attribute.startswith("_") or attribute in _WITHHELD.get(name, ())
        if not hidden and not isinstance(value, ModuleType):
            setattr(view, attribute, value)
    return view


def _checking(getter: Callable[..., object], names: slice) -> Callable[..., object]:
    def checked(*args: Any, **kwargs: Any) -> object:
        made = getter(*args, **kwargs)
        for path in args[names]:
            for name in path.split("."):
                check_attribute(name)
        return made

    return checked
