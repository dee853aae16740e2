"""The fork server, which loads an interpreter once and forks a guest for each socket it is sent.

It never sees a snippet or a value, so no guest can find another's data in inherited memory.
"""

import gc
import importlib
import os
import signal
import socket
import time
from contextlib import suppress
from typing import NoReturn

import msgspec

from sandbox._guest.channel import Channel
from sandbox._guest.confinement import Confinement
from sandbox._guest.guest import Guest, Interpreter
from sandbox._wire.messages import FORK_REQUEST, GuestConfig, Unavailable, frame
from sandbox._wire.shortages import is_shortage
from sandbox._wire.text import sendable

_WARM_UP_RUNS = 20
_ENVIRONMENT = {
    "TZ": "UTC0",
    # Numeric libraries start threads on import unless told not to, and a fork has only one.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
}


def serve(control_fd: int, config_json: str) -> NoReturn:
    gc.disable()  # nearly everything loaded here stays in use, so collecting would waste time
    # The descriptor has the number that it had in the host, and a guest closes only the low ones.
    control = socket.socket(fileno=os.dup(control_fd))
    os.close(control_fd)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the guests
    guest: Guest | Exception
    try:
        guest = _load(msgspec.json.decode(config_json, type=GuestConfig))
    except Exception as error:
        guest = error
    # Collections in a guest would otherwise write to, and so copy, every inherited page.
    gc.freeze()
    gc.enable()
    try:
        while True:
            request, descriptors, _, _ = socket.recv_fds(control, FORK_REQUEST.size, 2)
            if not request:
                break
            if len(descriptors) < 2:  # the kernel drops those for which this process has no room
                for descriptor in descriptors:
                    os.close(descriptor)
                continue
            socket_fd, tail_fd = descriptors
            _fork(guest, socket_fd, tail_fd, *FORK_REQUEST.unpack(request))
    finally:
        # End of file means that the host has exited or was killed. Kill the server and its guests.
        os.killpg(0, signal.SIGKILL)
    raise SystemExit


def _load(config: GuestConfig) -> Guest:
    os.environ.clear()
    for name, value in _ENVIRONMENT.items():
        os.putenv(name, value)
    time.tzset()
    _import_without_fork_hooks("threading", "random")
    channel = Channel()
    interpreter: Interpreter
    if config.language == "lua":
        from sandbox._guest.lua.interpreter import LuaInterpreter

        interpreter = LuaInterpreter(config, channel)
    else:
        from sandbox._guest.python.interpreter import PythonInterpreter

        interpreter = PythonInterpreter(config, channel)
    guest = Guest(interpreter, channel, Confinement(config))
    for _ in range(_WARM_UP_RUNS):
        guest.warm_up()
    return guest


def _import_without_fork_hooks(*modules: str) -> None:
    """Import modules without letting them register hooks that run at a fork.

    Their hooks would make every guest copy a hundred pages, and are not needed: the server has no
    other thread to clean up after, and each interpreter reseeds its own random numbers.
    """
    register = os.register_at_fork
    os.register_at_fork = lambda **hooks: None
    for name in modules:
        importlib.import_module(name)
    os.register_at_fork = register


def _fork(guest: Guest | Exception, socket_fd: int, tail_fd: int, memory: int, spare: bool) -> None:
    try:
        if isinstance(guest, Exception):
            cause = sendable(str(guest) or repr(guest))
            _refuse(socket_fd, Unavailable(cause, lasting=True, shortage=is_shortage(guest)))
        elif os.fork() == 0:
            try:
                guest.serve(socket_fd, tail_fd, memory, spare)
            finally:
                os._exit(0)
    except OSError as error:
        _refuse(socket_fd, Unavailable(f"cannot start a process: {error}", shortage=True))
    finally:
        os.close(socket_fd)
        os.close(tail_fd)


def _refuse(socket_fd: int, refusal: Unavailable) -> None:
    with suppress(ConnectionError):
        os.write(socket_fd, frame(refusal))
