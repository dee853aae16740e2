"""The Python side of the Lua interpreter. It loads the Lua files, and passes runs to them."""

from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any, NoReturn

from lupa.lua54 import LuaRuntime
from msgspec import Raw

from sandbox._guest import hints
from sandbox._guest.channel import Channel
from sandbox._guest.lua.checking.checker import LuaChecker
from sandbox._guest.lua.errors import NO_FUNCTION, Errors
from sandbox._guest.lua.requests import RandomState, answerer
from sandbox._guest.lua.saving.state import LuaFormat2, LuaState, split_names
from sandbox._guest.missing_files import MissingFiles
from sandbox._wire import bounds
from sandbox._wire.forking import GuestConfig
from sandbox._wire.messages import (
    LAST_CALLS,
    READ_VARIABLE,
    SHOW,
    CheckCode,
    CodeChecked,
    Done,
    Failure,
    Interface,
    RunCode,
)
from sandbox._wire.packing import BIG_INTEGER, unpack


class LuaInterpreter:
    REHEARSAL = b"x = 0 for y = 1, 1 do x = x + tool(y + 1) end", b"x = nil return 1"

    def __init__(self, config: GuestConfig, channel: Channel) -> None:
        missing = MissingFiles(escape="\\u{{{:x}}}")
        self._errors = Errors(lambda: split_names(self._lua["names"]()), missing, config.folder)
        self._runtime = lua = LuaRuntime(
            encoding=None,
            register_eval=False,
            register_builtins=False,
            unpack_returned_tuples=True,
            attribute_filter=_no_attributes,
        )
        random = RandomState(lua)

        def load(path: Path) -> Any:
            return lua.compile(path.read_bytes(), name="=sandbox")

        def load_all(folder: Path) -> Any:
            files = {path.stem.encode(): load(path) for path in folder.glob("*.lua")}
            rooms = {path.parent for path in folder.glob("*/*.lua")}
            return lua.table_from(files | {room.name.encode(): load_all(room) for room in rooms})

        modules = load_all(Path(__file__).parent)
        others = {
            "BIG_INTEGER": BIG_INTEGER,
            "SHOW": SHOW,
            "LAST_CALLS": LAST_CALLS,
            "READ_VARIABLE": READ_VARIABLE,
            "NO_FUNCTION": NO_FUNCTION,
        }
        constants = {
            name.encode(): value.encode() if isinstance(value, str) else value
            for name, value in (vars(bounds) | others).items()
            if name.isupper()
        }
        prelude = load(Path(config.prelude)) if config.prelude else None
        interpreter = modules[b"interpreter"](
            answerer(channel, random, missing),
            modules,
            lua.table_from(constants),
            prelude,
            config.folder,
        )
        self._lua = {name.decode(): function for name, function in interpreter.items()}
        self._checker = LuaChecker(self._lua, self._errors, config.folder)
        self.state = LuaState(self._lua["snapshot"], random)
        self.old_format = LuaFormat2(self._lua["format_2"])

    def after_fork(self) -> None:
        self._lua["after_fork"]()

    def reseed(self, seed: bytes) -> None:
        self._lua["reseed"](seed)

    def declare(self, interface: Interface) -> None:
        for name in (*self._errors.interface.namespaces, *self._errors.interface.functions):
            self._lua["withdraw"](name.encode())
        self._errors.interface = interface
        for name in interface.namespaces:
            self._lua["add_namespace"](name.encode(), hints.usage(name, interface).encode())
        for name, adapter in interface.functions.items():
            self._lua["add_function"](name.encode(), adapter and adapter.encode())

    def set_up(self, code: bytes, modules: Mapping[str, bytes]) -> Failure | None:
        for name, source in modules.items():
            self._checker.modules[name] = _without_shebang(source)
            digest = sha256(source).hexdigest().encode()
            self._lua["add_module"](name.encode(), _without_shebang(source), digest)
        self._errors.begin_setup(has_modules=bool(modules))
        return self._done(b"", *self._lua["set_up"](_without_shebang(code))).failure

    def check(self, request: CheckCode) -> CodeChecked:
        return self._checker.check(request, _without_shebang(request.code))

    def run(self, request: RunCode) -> Done:
        inputs, arguments = bytes(request.inputs), bytes(request.arguments)
        request.inputs = request.arguments = Raw()
        try:
            for name in request.lost:
                self._lua["stop_at"](name.encode())
            if request.function:
                self._errors.begin_call()
                return self._done(*self._lua["call"](request.function.encode(), arguments, inputs))
            self._errors.begin_run(request.code, request.number)
            code = _without_shebang(request.code)
            return self._done(*self._lua["run"](code, inputs, request.number))
        finally:
            if request.lost:
                self._lua["stop_nowhere"]()

    def _done(self, assigned: bytes, status: bytes, details: bytes, stack: bytes | None) -> Done:
        done = Done(assigned=sorted(split_names(assigned)))
        if status == b"ok":
            done.value = Raw(details)
        else:
            done.failure = self._errors.failure(status, details, unpack(stack) if stack else [])
        return done


def _without_shebang(code: bytes) -> bytes:
    return b"--" + code if code.startswith(b"#!") else code


def _no_attributes(*_: object) -> NoReturn:
    raise AttributeError("Python objects are closed to Lua")
