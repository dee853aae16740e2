"""The host's own code in a sandbox: its setup and its modules."""

import sys
from collections.abc import Mapping
from hashlib import sha256
from typing import NamedTuple

import anyio
import msgspec

from sandbox._host.base.errors import GuestLost, SandboxError, violation
from sandbox._host.functions.arguments import check_name
from sandbox._host.process.guest_process import GuestProcess
from sandbox._host.process.inbox import is_request
from sandbox._host.session.request import source_of
from sandbox._host.values.result import SnippetError, error_from
from sandbox._wire import bounds
from sandbox._wire.forking import GuestConfig
from sandbox._wire.messages import Call, Interface, Open, SetupDone


class HostCode(NamedTuple):
    setup: bytes
    modules: dict[str, bytes]
    digest: bytes


def checked_host_code(
    setup: str | None, modules: Mapping[str, str] | None, config: GuestConfig
) -> HostCode | None:
    if not (modules is None or isinstance(modules, Mapping)):
        raise TypeError(f"modules must map names to source text, not be a {type(modules).__name__}")
    sources = {}
    for name, source in (modules or {}).items():
        _check_module_name(name, config)
        sources[name] = _source(source, f"the module {name!r}")
    own = b"" if setup is None else _source(setup, "setup")
    if not (own or sources):
        return None
    both = msgspec.msgpack.encode([own, sorted(sources.items())])
    return HostCode(own, sources, sha256(both).digest())


def _check_module_name(name: object, config: GuestConfig) -> None:
    if not isinstance(name, str):
        raise TypeError(f"a module's name must be text, not {type(name).__name__}")
    try:
        for part in name.split("."):
            check_name(part, config.language)
    except ValueError as error:
        raise ValueError(f"a module cannot be named {name!r}: {error}") from None
    top = name.partition(".")[0]
    imported = (each.partition(".")[0] for each in config.imports)
    if config.language == "python" and (top in sys.stdlib_module_names or top in imported):
        raise ValueError(f"the module {name!r} would hide Python's {top!r}: give it another name")


def _source(code: object, what: str) -> bytes:
    if not isinstance(code, str):
        raise TypeError(f"{what} must be source text, not {type(code).__name__}")
    source = source_of(code)
    if isinstance(source, SnippetError):
        raise ValueError(f"{what} cannot be used: {source}")
    return source


async def run_setup(
    process: GuestProcess, names: Interface, code: HostCode, readings: bytes, timeout: float | None
) -> bytes:
    """Have a new guest run the setup, and return all its readings of clocks and random sources.

    It plays `readings` before it takes any new ones. `timeout` is that of the sandbox's runs.
    """
    taken = bytearray(readings)
    process.on_readings = lambda data: taken.extend((data or b"")[: bounds.TAPE_SIZE - len(taken)])
    process.send(Open(names, code.setup, code.modules, readings))
    least, most = bounds.SETUP_SECONDS
    seconds = min(max(timeout or most, least), most)
    problem: str | None = f"it did not end within {seconds:g} s"
    with anyio.move_on_after(seconds):
        try:
            problem = await _problem_with_setup(process)
        except GuestLost as cause:
            problem = str(cause)
    if problem:
        raise SandboxError(f"the sandbox's setup failed: {problem}")
    process.output.take()  # it belongs to no run
    return bytes(taken)


async def _problem_with_setup(process: GuestProcess) -> str | None:
    reply = await process.receive()
    if isinstance(reply, SetupDone):
        return str(error_from(reply.failure)) if reply.failure else None
    if not is_request(reply):
        raise violation("a message out of turn")
    name = reply.name[:100] if isinstance(reply, Call) else "the host"
    return (
        f"it called {name.strip('<>')}. Setup runs again in each new process, so "
        "it cannot call the host. Make the call in a function that it defines, or in a run."
    )
