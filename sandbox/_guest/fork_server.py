"""The fork server, which loads an interpreter once and forks a guest for each socket it is sent.

It never sees a snippet or a value, so no guest can find another's data in inherited memory.
"""

import gc
import itertools
import os
import signal
import socket
import sys
from contextlib import suppress
from typing import NoReturn

import msgspec

from sandbox._guest.channel import Channel
from sandbox._guest.confinement import environment, without_landlock
from sandbox._guest.confinement.confiner import (
    Confinement,
    GuestAllowance,
    make_room_for_the_socket,
)
from sandbox._guest.guest import Guest, Interpreter
from sandbox._guest.startup import import_without_fork_hooks
from sandbox._wire.forking import FORK_REQUEST, GuestConfig, is_shortage
from sandbox._wire.messages import Unavailable, frame
from sandbox._wire.text import sendable

_REHEARSALS = 12


def serve(control_fd: int, config_json: str) -> NoReturn:
    # The descriptor has the number that it had in the host, and a guest closes only the low ones.
    control = socket.socket(fileno=os.dup(control_fd))
    os.close(control_fd)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the guests
    guest: Guest | Exception
    config = msgspec.json.decode(config_json, type=GuestConfig)
    expected = 3 if config.folder else 2
    try:
        guest = _load(config)
    except Exception as error:
        guest = error
    os.dup2(1, 2)  # the host quotes what was written so far, to which no guest may add
    _freeze_heap()
    try:
        for served in itertools.count():
            request, descriptors, _, _ = socket.recv_fds(control, FORK_REQUEST.size, expected)
            if not request:
                break
            # A program's first guest does not wait for this, and many programs need no other.
            if served == 1 and isinstance(guest, Guest):
                _rehearse(guest)
            # The kernel drops the descriptors for which this process has no room.
            if len(descriptors) == expected:
                memory, disk, spare, zone = FORK_REQUEST.unpack(request)
                folder = descriptors[2] if config.folder else None
                allowance = GuestAllowance(memory, disk, folder, zone.decode())
                _fork(guest, descriptors[0], descriptors[1], allowance, spare)
            for descriptor in descriptors:
                os.close(descriptor)
    finally:
        # End of file means that the host has exited or was killed. Kill the server and its guests.
        os.killpg(0, signal.SIGKILL)
    raise SystemExit


def _load(config: GuestConfig) -> Guest:
    if config.language == "python":
        _import_asyncio(with_tls=bool(config.imports))
    make_room_for_the_socket()
    channel = Channel()
    with environment.loading(config):
        interpreter = _interpreter_for(config, channel)
        if config.lacks_landlock:
            channel.libraries = without_landlock.prepare(config.packages)
    return Guest(interpreter, channel, Confinement(config))


def _rehearse(guest: Guest) -> None:
    for _ in range(_REHEARSALS):
        guest.rehearse()
    _freeze_heap()


def _freeze_heap() -> None:
    """Collections in a guest would otherwise write to, and so copy, every inherited page."""
    gc.freeze()
    gc.enable()


def _interpreter_for(config: GuestConfig, channel: Channel) -> Interpreter:
    if config.language == "lua":
        from sandbox._guest.lua.interpreter import LuaInterpreter

        return LuaInterpreter(config, channel)
    from sandbox._guest.python.interpreter import PythonInterpreter

    return PythonInterpreter(config, channel)


def _import_asyncio(with_tls: bool) -> None:
    """Load asyncio here, because it would take each guest longer than many snippets run.

    It does without `ssl` if that is missing, which saves loading what only a network can use.
    """
    hides_ssl = not with_tls and "ssl" not in sys.modules
    if hides_ssl:
        sys.modules["ssl"] = None  # type: ignore[assignment]
    import_without_fork_hooks("asyncio", "concurrent.futures.thread")
    if hides_ssl:
        del sys.modules["ssl"]


def _fork(
    guest: Guest | Exception, socket_fd: int, tail_fd: int, allowance: GuestAllowance, spare: bool
) -> None:
    try:
        if isinstance(guest, Exception):
            cause = sendable(str(guest) or repr(guest))
            _refuse(socket_fd, Unavailable(cause, lasting=True, shortage=is_shortage(guest)))
        else:
            guest.fork(socket_fd, tail_fd, allowance, spare)
    except OSError as error:
        _refuse(socket_fd, Unavailable(f"cannot start a process: {error}", shortage=True))


def _refuse(socket_fd: int, refusal: Unavailable) -> None:
    with suppress(ConnectionError):
        os.write(socket_fd, frame(refusal))
