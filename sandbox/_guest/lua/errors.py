"""Rewords Lua's errors so that they say what to try next."""

import re
from collections import deque
from collections.abc import Callable
from typing import Any

from sandbox._guest import hints
from sandbox._guest.missing_files import MissingFiles
from sandbox._wire.messages import Failure, Interface

NO_FUNCTION = "<no function> "
"""Begins the error of a call from the host to a function that does not exist."""

_PLACE = re.compile(r"(snippet\d+|setup|module [\w.]+|file [^:\n]+):(\d+): ")
_POSITION = re.compile(rf"^(?:{_PLACE.pattern}|sandbox:\d+: )+")
_NIL_NAME = re.compile(r"attempt to .* a nil value \((global|field|method) '(\w+)'\)")
_NO_SUCH_MODULE = re.compile(r"module '.*' not found\. There (are no modules to load|is no file)")
_NO_SUCH_FILE = re.compile(r"(?:cannot open file '(.*)' \(|(.*): )No such file or directory")
_LOCALS = re.compile(rb"\blocal\s+(?:function\s+)?(\w+(?:\s*,\s*\w+)*)")
_NO_MODULES = "There are no modules to load: json, string, table, math and the rest are globals."
_NOT_LUA = ". Lua has `~=` for `!=`, and no `+=`. To give a value, write `return` before it."
_RENAMED = {"unpack": "table.unpack", "loadstring": "load", "pow": "x ^ y", "getn": "#t"}
_USE_REQUIRE = dict.fromkeys(("package", "dofile", "loadfile"), "Use require() to load a module.")
_WITHHELD = {
    "io": "There are no files here; use print().",
    "debug": "Use print() and pcall().",
    **dict.fromkeys(_USE_REQUIRE, _NO_MODULES),
}
_WITHHELD_FROM_OS = ("execute", "exit", "getenv", "remove", "rename", "setlocale", "tmpname")


class Errors:
    def __init__(
        self, names: Callable[[], list[str]], missing: MissingFiles, has_folder: bool
    ) -> None:
        """`names` returns the globals and library fields that exist when it is called."""
        self.interface = Interface()
        self._names = names
        self._in_os = (
            "listdir, remove, rename, " if has_folder else ""
        ) + "time, date, clock and difftime"
        self._missing, self._has_folder = missing, has_folder
        self._withheld = _WITHHELD | _USE_REQUIRE if has_folder else _WITHHELD
        self._run = 0
        self._current = ""
        """The current chunk's name. It is empty in a call, for which any snippet is current."""
        self._snippets: deque[bytes] = deque(maxlen=10)

    def begin_run(self, code: bytes, number: int) -> None:
        if not self._run:
            self._snippets.clear()  # forget the warm-up runs, which all have the number 0
        self._run, self._current = number, f"snippet{number}"
        self._snippets.append(code)
        self._missing.begin_run()

    def begin_call(self) -> None:
        self._current = ""
        self._missing.begin_run()

    def begin_setup(self, *, has_modules: bool) -> None:
        self._current = "setup"
        if has_modules:
            self._withheld = _WITHHELD | _USE_REQUIRE

    def failure(self, status: bytes, problem: bytes, entries: list[Any]) -> Failure:
        if status == b"syntax":
            return self.syntax_failure(problem)
        message, origin = _split(problem)
        stack = [hints.StackEntry(line, _text(name), _text(chunk)) for line, name, chunk in entries]
        # The stack does not cover coroutines, so the line of an error in one is only in the text.
        if origin and origin not in (entry._replace(function="") for entry in stack):
            stack.insert(0, origin)
        kind, explained = self._explain(message)
        if self._has_folder and (hint := self._about_files(message[:5000])) not in explained:
            explained = f"{explained.removesuffix('.')}. {hint}"
        return hints.failure(kind, explained, stack, self._current)

    def _about_files(self, message: str) -> str:
        if missing := _NO_SUCH_FILE.match(message):
            return self._missing.for_path(missing[1] or missing[2] or "")
        # `io.open(name):read()` drops the message, and fails on the nil.
        return self._missing.for_path(self._missing.last) if "nil" in message else ""

    @staticmethod
    def syntax_failure(problem: bytes) -> Failure:
        message, origin = _split(problem)
        if message == "C stack overflow":
            message = hints.NESTED_TOO_DEEPLY
        elif message.startswith("syntax error near") or message.endswith(("'!'", "'{'")):
            message += _NOT_LUA
        return Failure("syntax", hints.clipped(message), origin.line if origin else None)

    def withholding(self, path: str) -> str | None:
        """Say that the sandbox withholds a global or a `library.field`, if it does."""
        library, _, field = path.partition(".")
        if path in self._withheld or (library == "os" and field in _WITHHELD_FROM_OS):
            return self._not_available(path).rstrip()
        return None

    def undefined(self, name: str) -> str:
        """Word the error for a global that a snippet, which has yet to run, needs."""
        return self._undefined(name, list(self._snippets))

    def _explain(self, message: str) -> tuple[str, str]:
        if message.startswith(NO_FUNCTION):
            variables = (name for name in self._names() if "." not in name)
            return "runtime", hints.no_function(message.removeprefix(NO_FUNCTION), variables)
        if _NO_SUCH_MODULE.match(message[:400]):
            return "refused", f"{message} {self.interface.hint}"
        if not (nil := _NIL_NAME.fullmatch(message[:200])):
            return "runtime", message
        place, name = nil.groups()
        if name in _RENAMED:
            return "runtime", _renamed(name)
        known = self._names()
        if place != "global":
            if name in _WITHHELD_FROM_OS:
                return "refused", f"{message}. `os` has only {self._in_os}."
            fields = (name for name in (*known, *self.interface.functions) if "." in name)
            suggestion = hints.nearest(name, fields) if "call" in message else ""
            return "runtime", message + (suggestion and f".{suggestion}")
        if name in self._withheld:
            return "refused", self._not_available(name)
        return "runtime", self._undefined(name, list(self._snippets)[:-1])

    def _undefined(self, name: str, earlier_snippets: list[bytes]) -> str:
        if name in _RENAMED:
            return _renamed(name)
        declared = _LOCALS.findall(b"\n".join(earlier_snippets))
        if name.encode() in {each.strip() for names in declared for each in names.split(b",")}:
            return (
                f"'{name}' is not defined: it was a `local` of an earlier snippet, and those are "
                "gone. Leave out `local` to keep a variable."
            )
        message = hints.undefined(name, self._names(), self.interface)
        # Some snippets cannot be searched, because they ran in an earlier guest or too long ago.
        if self._run > len(self._snippets):
            message += " If it was a `local` of an earlier snippet, those are gone."
        return message

    def _not_available(self, name: str) -> str:
        if name not in self._withheld:
            return f"'{name}' is not available. `os` has only {self._in_os}."
        return f"'{name}' is not available. {self._withheld[name]} {self.interface.hint}"


def _renamed(name: str) -> str:
    return f"Lua 5.4 has no '{name}' there. Write `{_RENAMED[name]}`."


def _split(problem: bytes) -> tuple[str, hints.StackEntry | None]:
    """Return an error's message, and the chunk and the line that Lua has put before it."""
    text = _text(problem)
    position = _POSITION.match(text)
    message = text[position.end() :] if position else text
    if message in ("not enough memory", "resulting string too large"):
        raise MemoryError
    places = _PLACE.findall(position[0]) if position else []
    return message, hints.StackEntry(int(places[-1][1]), "", places[-1][0]) if places else None


def _text(string: str | bytes) -> str:
    return string if isinstance(string, str) else string.decode(errors="replace")
