"""Rewords Lua's errors so that they say what to try next."""

import re
from collections import deque
from collections.abc import Callable
from typing import Any

from sandbox._guest import hints
from sandbox._wire.messages import Failure, Interface

_POSITION = re.compile(r"^(?:(?:snippet(\d+)|sandbox):(\d+): )+")
_NIL_NAME = re.compile(r"attempt to .* a nil value \((global|field|method) '(\w+)'\)")
_LOCALS = re.compile(rb"\blocal\s+(?:function\s+)?(\w+(?:\s*,\s*\w+)*)")
_NO_MODULES = "There are no modules to load: json, string, table, math and the rest are globals."
_NOT_LUA = ". Lua has `~=` for `!=`, and no `+=`. To give a value, write `return` before it."
_RENAMED = {"unpack": "table.unpack", "loadstring": "load", "pow": "x ^ y", "getn": "#t"}
_WITHHELD = {
    "io": "There are no files here; use print().",
    "debug": "Use print() and pcall().",
    **dict.fromkeys(("require", "package", "dofile", "loadfile"), _NO_MODULES),
}
_WITHHELD_FROM_OS = ("execute", "exit", "getenv", "remove", "rename", "setlocale", "tmpname")


class Errors:
    def __init__(self, names: Callable[[], list[str | bytes]], has_folder: bool) -> None:
        """`names` returns the globals and library fields that exist when it is called."""
        self.interface = Interface()
        self._names = names
        self._in_os = ("remove, rename, " if has_folder else "") + "time, date, clock and difftime"
        self._run = 0
        self._snippets: deque[bytes] = deque(maxlen=10)

    def begin_run(self, code: bytes, number: int) -> None:
        if not self._run:
            self._snippets.clear()  # forget the warm-up runs, which all have the number 0
        self._run = number
        self._snippets.append(code)

    def failure(self, status: bytes, problem: bytes, entries: list[Any]) -> Failure:
        text = _text(problem)
        position = _POSITION.match(text)
        message = text[position.end() :] if position else text
        if message in ("not enough memory", "resulting string too large"):
            raise MemoryError
        stack = [
            hints.StackEntry(line, _text(name), run == self._run) for line, name, run in entries
        ]
        # The stack does not cover coroutines, so the line of an error in one is only in the text.
        origin = re.findall(r"snippet(\d+):(\d+)", position[0])[-1:] if position else []
        for run, line in origin:
            if all(entry.line != int(line) for entry in stack):
                stack.insert(0, hints.StackEntry(int(line), "", int(run) == self._run))
        if status == b"syntax":
            if message == "C stack overflow":
                message = hints.NESTED_TOO_DEEPLY
            elif message.startswith("syntax error near") or message.endswith(("'!'", "'{'")):
                message += _NOT_LUA
            return Failure("syntax", hints.clipped(message), stack[0].line if stack else None)
        return hints.failure(*self._explain(message), stack)

    def _explain(self, message: str) -> tuple[str, str]:
        if not (nil := _NIL_NAME.fullmatch(message[:200])):
            return "runtime", message
        place, name = nil.groups()
        if name in _RENAMED:
            return "runtime", f"Lua 5.4 has no '{name}' there. Write `{_RENAMED[name]}`."
        known = [_text(name) for name in self._names()]
        if place != "global":
            if name in _WITHHELD_FROM_OS:
                return "refused", f"{message}. `os` has only {self._in_os}."
            fields = (name for name in (*known, *self.interface.functions) if "." in name)
            suggestion = hints.nearest(name, fields) if "call" in message else ""
            return "runtime", message + (suggestion and f".{suggestion}")
        if name in _WITHHELD:
            return "refused", f"'{name}' is not available. {_WITHHELD[name]} {self.interface.hint}"
        if name.encode() in self._earlier_locals():
            return "runtime", (
                f"'{name}' is not defined: it was a `local` of an earlier snippet, and those are "
                "gone. Leave out `local` to keep a variable."
            )
        message = hints.undefined(name, known, self.interface)
        # Some snippets cannot be searched, because they ran in an earlier guest or too long ago.
        if self._run > len(self._snippets):
            message += " If it was a `local` of an earlier snippet, those are gone."
        return "runtime", message

    def _earlier_locals(self) -> set[bytes]:
        declared = _LOCALS.findall(b"\n".join(list(self._snippets)[:-1]))
        return {name.strip() for names in declared for name in names.split(b",")}


def _text(string: str | bytes) -> str:
    return string if isinstance(string, str) else string.decode(errors="replace")
