"""Python's half of the Lua engine: it loads the Lua half, and does its I/O and its wording."""

import json
import os
import re
from collections import deque
from pathlib import Path
from typing import Any, NoReturn

from lupa.lua54 import LuaRuntime
from msgspec import Raw

from sandbox._wire import bounds
from sandbox._wire.messages import Done, Failure, Image, Interface, Raise, Return
from sandbox._wire.packing import BIG_INTEGER, pack, unpack
from sandbox._wire.values import plain
from sandbox._worker import hints
from sandbox._worker.link import Link
from sandbox._worker.worker import Snapshot

_POSITION = re.compile(r"^(?:(?:snippet(\d+)|sandbox):(\d+): )+")
_NIL_NAME = re.compile(r"attempt to .* a nil value \((global|field|method) '(\w+)'\)")
_LOCALS = re.compile(rb"\blocal\s+(?:function\s+)?(\w+(?:\s*,\s*\w+)*)")
_NO_MODULES = "There are no modules to load: json, string, table, math and the rest are globals."
_WITHHELD = {
    "io": "There are no files here; use print().",
    "debug": "Use print() and pcall().",
    **dict.fromkeys(("require", "package", "dofile", "loadfile"), _NO_MODULES),
}
_WITHHELD_FROM_OS = ("execute", "exit", "getenv", "remove", "rename", "setlocale", "tmpname")


class LuaEngine:
    def __init__(self, image: Image, link: Link) -> None:
        self._link = link
        self._interface = Interface()
        self._run = 0
        self._recent_code: deque[bytes] = deque(maxlen=10)
        self._runtime = lua = LuaRuntime(
            encoding=None,
            register_eval=False,
            register_builtins=False,
            unpack_returned_tuples=True,
            attribute_filter=_no_attributes,
        )

        def load(path: Path) -> Any:
            return lua.compile(path.read_bytes(), name="=sandbox")

        modules = {path.stem.encode(): load(path) for path in Path(__file__).parent.glob("*.lua")}
        constants = {
            name.encode(): value.encode() if isinstance(value, str) else value
            for name, value in (vars(bounds) | {"BIG_INTEGER": BIG_INTEGER}).items()
            if name.isupper()
        }
        prelude = load(Path(image.prelude)) if image.prelude else None
        engine = modules[b"engine"](
            self._answer, lua.table_from(modules), lua.table_from(constants), prelude
        )
        self._lua = {name.decode(): function for name, function in engine.items()}

    def reseed(self) -> None:
        self._lua["reseed"](*memoryview(os.urandom(16)).cast("q"))

    def declare(self, interface: Interface) -> None:
        for name in (*self._interface.namespaces, *self._interface.functions):
            self._lua["withdraw"](name.encode())
        self._interface = interface
        for name, usage in interface.namespaces.items():
            self._lua["add_namespace"](name.encode(), usage.encode())
        for name, adapter in interface.functions.items():
            self._lua["add_function"](name.encode(), adapter and adapter.encode())

    def run(self, code: bytes, inputs: bytes, number: int) -> Done:
        self._run = number
        if code.startswith(b"#!"):
            code = b"--" + code
        status, details, assigned = self._lua["run"](code, inputs, self._run)
        done = Done(assigned=_names(assigned))
        if status == b"ok":
            done.value = Raw(details)
        else:
            done.failure = self._failure(status, *unpack(details))
        self._recent_code.append(code)
        return done

    def save(self, room: int) -> Snapshot:
        data, lost, overflowed = self._lua["save"](room)
        return Snapshot(data, _names(lost), overflowed)

    def restore(self, snapshot: bytes) -> None:
        self._lua["restore"](snapshot)

    def is_pristine(self) -> bool:
        return bool(self._lua["is_pristine"]())

    def _answer(self, request: bytes, subject: bytes, args: bytes = b"") -> tuple[bytes, bytes]:
        if request == b"print":
            self._link.print(subject)
            return b"ok", b""
        if request != b"call":
            try:
                return b"ok", _to_json(subject) if request == b"to_json" else _from_json(subject)
            except (ValueError, TypeError, RecursionError) as error:
                return b"error", f"json: {error}".encode()
        match self._link.call(subject.decode(), args):
            case Return(value):
                return b"ok", bytes(value)
            case Raise(name, _, message):
                return b"error", f"{name}: {message}".encode()
        return b"halt", b""

    def _failure(self, status: bytes, problem: str | bytes, frames: list[Any]) -> Failure:
        text = _text(problem)
        position = _POSITION.match(text)
        message = text[position.end() :] if position else text
        if message in ("not enough memory", "resulting string too large"):
            raise MemoryError
        stack = [hints.Frame(line, _text(name), run == self._run) for line, name, run in frames]
        # Inside a coroutine, only the message knows where the error began.
        origin = re.findall(r"snippet(\d+):(\d+)", position[0])[-1:] if position else []
        for run, line in origin:
            if all(frame.line != int(line) for frame in stack):
                stack.insert(0, hints.Frame(int(line), "", int(run) == self._run))
        if status == b"syntax":
            if message == "C stack overflow":
                message = hints.NESTED_TOO_DEEPLY
            return Failure("syntax", hints.clipped(message), stack[0].line if stack else None)
        return hints.failure(*self._explain(message), stack)

    def _explain(self, message: str) -> tuple[str, str]:
        if not (nil := _NIL_NAME.fullmatch(message[:200])):
            return "runtime", message
        place, name = nil.groups()
        known = [_text(name) for name in unpack(self._lua["names"]())]
        if place != "global":
            if name in _WITHHELD_FROM_OS:
                return "refused", f"{message}. `os` has only time, date, clock and difftime."
            fields = (name for name in (*known, *self._interface.functions) if "." in name)
            suggestion = hints.nearest(name, fields) if "call" in message else ""
            return "runtime", message + (suggestion and f".{suggestion}")
        if name in _WITHHELD:
            return "refused", f"'{name}' is not available. {_WITHHELD[name]} {self._interface.hint}"
        if name.encode() in self._earlier_locals():
            return "runtime", (
                f"'{name}' is not defined: it was a `local` of an earlier snippet, and those are "
                "gone. Leave out `local` to keep a variable."
            )
        return "runtime", hints.undefined(name, known, self._interface)

    def _earlier_locals(self) -> set[bytes]:
        declared = _LOCALS.findall(b"\n".join(self._recent_code))
        return {name.strip() for names in declared for name in names.split(b",")}


def _no_attributes(*_: object) -> NoReturn:
    raise AttributeError("Python objects are closed to Lua")


def _names(joined: bytes) -> list[str]:
    return sorted(joined.decode().split("\0")) if joined else []


def _text(string: str | bytes) -> str:
    return string if isinstance(string, str) else string.decode(errors="replace")


def _to_json(packed: bytes) -> bytes:
    return json.dumps(
        _sorted(unpack(packed)), ensure_ascii=False, allow_nan=False, separators=(",", ":")
    ).encode()


def _sorted(data: Any) -> Any:
    """A table has no order of its own, so equal tables need sorting to give equal text."""
    if isinstance(data, dict):
        return {key: _sorted(data[key]) for key in sorted(data, key=str)}
    return [_sorted(item) for item in data] if isinstance(data, list) else data


def _from_json(text: bytes) -> bytes:
    return pack(plain(json.loads(text)))
