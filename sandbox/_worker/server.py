"""The fork server: it loads an engine once, then forks a fresh worker for each socket it is sent.

It never sees a snippet or a value, so no worker can find another's data in inherited memory.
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

from sandbox._wire.messages import FORK_REQUEST, Image, Unavailable, frame
from sandbox._worker.confinement import Confinement
from sandbox._worker.link import Link
from sandbox._worker.worker import Engine, Worker

_REHEARSALS = 20
_ENVIRONMENT = {
    "TZ": "UTC0",
    # Numeric libraries start threads on import unless told not to, and a fork has only one.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
}


def serve(control_fd: int, image_json: str) -> NoReturn:
    gc.disable()  # nearly all that it loads is kept
    control = socket.socket(fileno=control_fd)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the workers
    worker: Worker | Exception
    try:
        worker = _load(msgspec.json.decode(image_json, type=Image))
    except Exception as error:
        worker = error
    # Collections in a worker would otherwise write to, and so copy, every inherited page.
    gc.freeze()
    gc.enable()
    try:
        while True:
            request, sockets, _, _ = socket.recv_fds(control, FORK_REQUEST.size, 1)
            if not request:
                break
            _fork(worker, sockets[0], *FORK_REQUEST.unpack(request))
    finally:
        # End of file means that the host is gone, however it went.
        os.killpg(0, signal.SIGKILL)
    raise SystemExit


def _load(image: Image) -> Worker:
    os.environ.clear()
    for name, value in _ENVIRONMENT.items():
        os.putenv(name, value)
    time.tzset()
    _import_without_fork_hooks("threading", "random")
    link = Link()
    engine: Engine
    if image.language == "lua":
        from sandbox._worker.lua.engine import LuaEngine

        engine = LuaEngine(image, link)
    else:
        from sandbox._worker.python.engine import PythonEngine

        engine = PythonEngine(image, link)
    worker = Worker(engine, link, Confinement(image))
    for _ in range(_REHEARSALS):
        worker.rehearse()
    return worker


def _import_without_fork_hooks(*modules: str) -> None:
    """These hooks would copy a hundred pages in every worker, for nothing: the server has no other
    thread to clear up after, and each engine reseeds its own random numbers.
    """
    register = os.register_at_fork
    os.register_at_fork = lambda **hooks: None
    for name in modules:
        importlib.import_module(name)
    os.register_at_fork = register


def _fork(worker: Worker | Exception, channel: int, memory: int, spare: bool) -> None:
    try:
        if isinstance(worker, Exception):
            _refuse(channel, Unavailable(str(worker), lasting=True))
        elif os.fork() == 0:
            try:
                worker.live(channel, memory, spare)
            finally:
                os._exit(0)
    except OSError as error:
        _refuse(channel, Unavailable(f"cannot start a process: {error}"))
    finally:
        os.close(channel)


def _refuse(channel: int, refusal: Unavailable) -> None:
    with suppress(ConnectionError):
        os.write(channel, frame(refusal))
