"""The Python side of the Lua interpreter. It loads the Lua files, and does their I/O for them."""

import ctypes
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from hashlib import sha256
from itertools import compress
from pathlib import Path
from typing import Any, NoReturn

from lupa.lua54 import LuaRuntime
from msgspec import Raw

from sandbox._guest import hints
from sandbox._guest.channel import Channel
from sandbox._guest.lua.errors import NO_FUNCTION, Errors
from sandbox._guest.lua.json_text import CONVERSIONS
from sandbox._guest.lua.saving.snapshots import Snapshots
from sandbox._guest.snapshots import Contents, PieceReader, PieceWriter
from sandbox._wire import bounds
from sandbox._wire.messages import (
    LAST_CALLS,
    READ_VARIABLE,
    SHOW,
    Answer,
    Done,
    Failure,
    GuestConfig,
    Halt,
    Interface,
    Raise,
    Return,
)
from sandbox._wire.packing import BIG_INTEGER, unpack
from sandbox._wire.text import sendable

_AFTER_A_NAME = b"\xff"
_GeneratorState = ctypes.c_char * 32
"""Lua 5.4's generator is xoshiro256**, whose state is four words of 64 bits."""


class LuaInterpreter:
    REHEARSAL = b"x = 1 + 1", b"x = nil return 1"

    def __init__(self, config: GuestConfig, channel: Channel) -> None:
        self._channel = channel
        self._errors = Errors(lambda: unpack(self._lua["names"]()), config.folder)
        self._runtime = lua = LuaRuntime(
            encoding=None,
            register_eval=False,
            register_builtins=False,
            unpack_returned_tuples=True,
            attribute_filter=_no_attributes,
        )
        self._random = _RandomState(lua)
        self._stop: Callable[[str], NoReturn] | None = None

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
            self._answer, modules, lua.table_from(constants), prelude, config.folder
        )
        self._lua = {name.decode(): function for name, function in interpreter.items()}
        self._snapshots = Snapshots(self._lua["snapshot"])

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

    def limit_imports(self, allowed: Sequence[str] | None) -> None:
        """Lua has nothing to import."""

    def set_up(self, code: bytes, modules: Mapping[str, bytes]) -> Failure | None:
        for name, source in modules.items():
            digest = sha256(source).hexdigest().encode()
            self._lua["add_module"](name.encode(), _without_shebang(source), digest)
        self._errors.begin_setup(has_modules=bool(modules))
        return self._done(b"", *self._lua["set_up"](_without_shebang(code))).failure

    def check(self, code: bytes) -> list[Failure]:
        code = _without_shebang(code)
        if problem := self._lua["check"](code):
            return [self._errors.syntax_failure(problem)]
        return self._errors.refusals_in(code.decode())

    def run(self, code: bytes, inputs: memoryview, number: int) -> Done:
        self._errors.begin_run(code, number)
        return self._done(*self._lua["run"](_without_shebang(code), _take(inputs), number))

    def call(self, name: str, arguments: memoryview, inputs: memoryview, number: int) -> Done:
        self._errors.begin_call()
        return self._done(*self._lua["call"](name.encode(), _take(arguments), _take(inputs)))

    def _done(self, assigned: bytes, status: bytes, details: bytes, stack: bytes | None) -> Done:
        done = Done(assigned=_names(assigned))
        if status == b"ok":
            done.value = Raw(details)
        else:
            done.failure = self._errors.failure(status, details, unpack(stack) if stack else [])
        return done

    def save(self, pieces: PieceWriter, *, in_reply: bool) -> Contents:
        entries, kept, lost, _ = self._snapshots.save(pieces, in_reply=in_reply)
        has_own_seed, *redirected = self._lua["settings"]()
        lost += compress(("io.input", "io.output"), redirected)
        return Contents([self._random.get(), has_own_seed, entries], kept, sorted(lost))

    def restore(self, index: Any, pieces: PieceReader, *, data_only: bool) -> list[str]:
        random_state, has_own_seed, entries = index
        lost = self._snapshots.restore(entries, pieces, data_only=data_only)
        self._random.set(random_state)
        self._lua["set_has_own_seed"](has_own_seed)
        return lost

    @contextmanager
    def stopping_at(
        self, names: Collection[str], stop: Callable[[str], NoReturn]
    ) -> Iterator[None]:
        self._stop = stop
        try:
            for name in names:
                self._lua["stop_at"](name.encode())
            yield
        finally:
            self._lua["stop_nowhere"]()

    def restore_format_2(
        self, encodings: list[bytes], read_part: Callable[[str], bytes]
    ) -> list[str]:
        return sorted(unpack(self._lua["format_2"][b"restore"](b"".join(encodings))))

    def equals_format_2(
        self, encodings: list[bytes], read_part: Callable[[str], bytes], left_out: Collection[str]
    ) -> bool:
        return bool(self._lua["format_2"][b"equals"](b"".join(encodings), _joined(left_out)))

    def _answer(self, request: bytes, subject: Any = None, args: bytes = b"") -> tuple[Any, ...]:
        """Return a status, which is `ok`, `error` or `halt`, and then what Lua asked for."""
        calls = self._channel.calls
        if request == b"call":
            return _for_lua(calls.call(subject.decode(), args))
        if request == b"print":
            self._channel.print(subject)
            return b"ok", b""
        if request == b"start":
            return b"ok", calls.start(subject.decode(), args)
        if request == b"cancel":
            calls.cancel(subject)
            return b"ok", b""
        if request == b"at_once":
            return b"ok", calls.at_once
        if request == b"wait":
            ticket, answer = calls.wait() or (0, Halt())
            return (b"ok", ticket, *_for_lua(answer)) if ticket else _for_lua(answer)
        if request == b"random_state":
            return b"ok", self._random.get()
        if request == b"stop" and self._stop:
            self._stop(subject.decode())
        tape = self._channel.tape
        if request == b"clock":
            return b"ok", tape.read(tape.process_time) // 1000 / 1e6
        if request == b"time":
            return b"ok", tape.wall_time() // 10**9
        if request == b"random_bytes":
            return b"ok", tape.random_bytes(subject)
        if request == b"replace_surrogates":
            return b"ok", sendable(subject.decode(errors="surrogatepass")).encode()
        try:
            return b"ok", CONVERSIONS[request](subject)
        except (ValueError, TypeError, RecursionError) as error:
            return b"error", f"json: {error}".encode()


def _without_shebang(code: bytes) -> bytes:
    return b"--" + code if code.startswith(b"#!") else code


def _take(view: memoryview) -> bytes:
    with view:
        return bytes(view)


def _for_lua(answer: Answer) -> tuple[bytes, bytes]:
    match answer:
        case Return(value):
            return b"ok", bytes(value)
        case Raise(name, _, message):
            return b"error", f"{name}: {message}".encode()
    return b"halt", b""


def _no_attributes(*_: object) -> NoReturn:
    raise AttributeError("Python objects are closed to Lua")


def _names(joined: bytes) -> list[str]:
    return sorted(map(bytes.decode, joined.split(_AFTER_A_NAME)[:-1])) if joined else []


def _joined(names: Iterable[str]) -> bytes:
    return b"".join(name.encode() + _AFTER_A_NAME for name in names)


class _RandomState:
    """Reads and sets the state of `math.random`, which Lua itself can only seed."""

    def __init__(self, runtime: Any) -> None:
        # The state is the whole of a userdata, which the function keeps alive and Lua never moves.
        address = runtime.eval("string.format('%p', select(2, debug.getupvalue(math.random, 1)))")
        self._memory = _GeneratorState.from_address(int(address, 16))

    def get(self) -> bytes:
        return self._memory.raw

    def set(self, state: bytes) -> None:
        self._memory.raw = state
