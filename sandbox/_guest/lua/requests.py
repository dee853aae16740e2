"""Answers what the Lua files ask of Python: calls to the host, the tape, folders and JSON.

Values are passed as MessagePack.
"""

import ctypes
import errno
import json
import os
from collections.abc import Callable
from typing import Any

from sandbox._guest import hints
from sandbox._guest.channel import Channel
from sandbox._guest.confinement.old_landlock import CANNOT_MOVE
from sandbox._guest.missing_files import MissingFiles
from sandbox._wire.messages import Answer, Halt, Raise, Return
from sandbox._wire.packing import pack, unpack
from sandbox._wire.text import sendable, text_in
from sandbox._wire.values import Copier

_GeneratorState = ctypes.c_char * 32
"""Lua 5.4's generator is xoshiro256**, whose state is four words of 64 bits."""


class RandomState:
    """Reads and sets the state of `math.random`, which Lua itself can only seed."""

    def __init__(self, runtime: Any) -> None:
        # The state is the whole of a userdata, which the function keeps alive and Lua never moves.
        address = runtime.eval("string.format('%p', select(2, debug.getupvalue(math.random, 1)))")
        self._memory = _GeneratorState.from_address(int(address, 16))

    def get(self) -> bytes:
        return self._memory.raw

    def set(self, state: bytes) -> None:
        self._memory.raw = state


def answerer(
    channel: Channel, random: RandomState, missing: MissingFiles
) -> Callable[..., tuple[Any, ...]]:
    """Return the function behind `host.ask`. It gives `ok`, `error` or `halt`, and the answer."""
    calls, tape = channel.calls, channel.tape
    conversions = {b"to_json": _to_json, b"show": _show, b"from_json": _from_json}
    others: dict[bytes, Callable[..., Any]] = {
        b"print": channel.print,
        b"start": lambda name, args: calls.start(name.decode(), args),
        b"cancel": calls.cancel,
        b"at_once": lambda: calls.at_once,
        b"stop": lambda name: channel.stop_at_lost_variable(name.decode()),
        b"clock": lambda: tape.process_time.nanoseconds() // 1000 / 1e6,
        b"time": lambda: tape.wall.nanoseconds() // 10**9,
        b"random_bytes": tape.random_bytes,
        b"missing_file": lambda name: missing.after_miss(os.fsdecode(name)).encode(),
        b"cannot_move": CANNOT_MOVE.encode,
        b"note_outdated": lambda pairs: channel.print(_outdated(pairs)),
        b"random_state": random.get,
        b"replace_surrogates": lambda text: sendable(text.decode(errors="surrogatepass")).encode(),
    }

    def answer(request: bytes, *args: Any) -> tuple[Any, ...]:
        if request == b"call":
            return _for_lua(calls.call(args[0].decode(), args[1]))
        if request == b"wait":
            ticket, reply = calls.wait() or (0, Halt())
            return (b"ok", ticket, *_for_lua(reply)) if ticket else _for_lua(reply)
        if request == b"list_folder":
            return b"ok", *_listing(args[0])
        if request in others:
            return b"ok", others[request](*args)
        try:
            return b"ok", conversions[request](*args)
        except (ValueError, TypeError, RecursionError) as error:
            return b"error", f"json: {error}".encode()

    return answer


def _for_lua(answer: Answer) -> tuple[bytes, bytes]:
    match answer:
        case Return(value):
            return b"ok", bytes(value)
        case Raise(name, _, message):
            return b"error", f"{name}: {message}".encode()
    return b"halt", b""


def _listing(folder: bytes) -> tuple[bytes, int | None]:
    """Return a folder's names with zero bytes between them, or an error's text and number."""
    try:
        with os.scandir(folder) as entries:
            found = sorted((entry.name, _is_folder(entry)) for entry in entries)
    except (OSError, ValueError) as error:
        code = getattr(error, "errno", None) or errno.EINVAL
        return os.strerror(code).encode(), code
    return b"\0".join(name + b"/" * is_folder for name, is_folder in found), None


def _is_folder(entry: os.DirEntry[bytes]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # it is a link that cannot be followed
        return False


def _outdated(pairs: bytes) -> bytes:
    texts = pairs.decode(errors="replace").split("\0")
    return hints.outdated(dict(zip(texts[::2], texts[1::2], strict=False)), "require").encode()


def _to_json(packed: bytes) -> bytes:
    return _dumps(_sorted(unpack(packed)), allow_nan=False)


def _show(packed: bytes) -> bytes:
    """Format a value as JSON for `print`, also allowing NaN, infinities and non-UTF-8 strings."""
    return _dumps(_sorted(unpack(packed), to_show=True))


def _from_json(text: bytes) -> bytes:
    # Given bytes, `json` guesses their encoding, and a confined process cannot import its codec.
    value = json.loads(text.decode(errors="surrogatepass").removeprefix("\ufeff"))
    return pack(Copier(False, 0).copy_to_pack(value))


def _dumps(data: Any, **options: Any) -> bytes:
    return json.dumps(data, ensure_ascii=False, separators=(",", ":"), **options).encode()


def _sorted(data: Any, to_show: bool = False) -> Any:
    """Sort every map's keys, so that equal Lua tables, which are unordered, give equal text."""
    if isinstance(data, dict):
        if not to_show:
            _check_keys(data)
        keys = sorted(data, key=str)
        return {_sorted(key, to_show): _sorted(data[key], to_show) for key in keys}
    if isinstance(data, list):
        return [_sorted(item, to_show) for item in data]
    if not isinstance(data, bytes):
        return data
    return text_in(data) or (data.decode(errors="backslashreplace") if to_show else data)


def _check_keys(data: dict[Any, Any]) -> None:
    for key in data:
        if not isinstance(key, str | bytes) and (text := json.dumps(key)) in data:
            raise ValueError(f'the keys {text} and "{text}" are the same in JSON')
