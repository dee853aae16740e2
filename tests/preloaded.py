"""Runs Python programs in processes that are forked from an interpreter with its imports done.

A new interpreter spends one to three seconds on imports before a worker or a command does anything.
A forked one has its own arguments, folder, environment and streams, and exits as Python always
does. A test of what a program imports, or of how it starts, needs `subprocess` instead.
"""

import atexit
import functools
import gc
import importlib
import io
import os
import pkgutil
import runpy
import socket
import subprocess
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

_LIBRARIES = [
    "alembic.command",
    "genai_prices.data",
    "psycopg",
    "pytest",
    "sqlalchemy.dialects.postgresql.psycopg",
    "sqlalchemy.dialects.sqlite",
    "sqlite3",
    "uvicorn",
]
_NOT_PRELOADED = ("__main__", "_notebook", "migrations", "prelude")
_one_request_at_a_time = threading.Lock()


class Popen(psutil.Process):
    """Takes the place of `subprocess.Popen` for a Python command, and its pipes carry text.

    The command is `sys.executable`, then a script, `-m MODULE` or `-c CODE`, and then arguments.
    """

    def __init__(self, command, *, stdin=0, stdout=1, stderr=2, cwd=None, env=None):
        assert command[0] == sys.executable
        self.returncode = self.stdin = self.stdout = self.stderr = None
        with ExitStack() as sent:
            streams = {"stdin": stdin, "stdout": stdout, "stderr": stderr}
            descriptors = [self._descriptor(name, to, sent) for name, to in streams.items()]
            program = [*map(str, command[1:])], str(cwd or Path.cwd()), dict(env or os.environ)
            super().__init__(_ask(program, descriptors))

    def _descriptor(self, name, stream, sent):
        if stream != subprocess.PIPE:
            return stream if isinstance(stream, int) else stream.fileno()
        reader, writer = os.pipe()
        ours, theirs, mode = (writer, reader, "w") if name == "stdin" else (reader, writer, "r")
        setattr(self, name, os.fdopen(ours, mode))
        sent.callback(os.close, theirs)
        return theirs

    def poll(self):
        if self.returncode is None:
            self.returncode = _ask(self.pid)
        return self.returncode

    def wait(self, timeout=100):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            assert time.monotonic() < deadline, "the process did not end"
            time.sleep(0.003)
        return self.returncode

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """Kill the process if it is still running."""
        if self.poll() is None:
            self.kill()
            self.wait()
        for pipe in filter(None, (self.stdin, self.stdout, self.stderr)):
            with suppress(BrokenPipeError):
                pipe.close()


def run(command, input="", **options):
    """Run a Python command on pipes, as `subprocess.run` does with `capture_output` and `text`."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with ThreadPoolExecutor() as threads, Popen(command, **pipes, **options) as process:
        outputs = [threads.submit(pipe.read) for pipe in (process.stdout, process.stderr)]
        with suppress(BrokenPipeError), process.stdin:
            process.stdin.write(input)
        stdout, stderr = (output.result() for output in outputs)
        return subprocess.CompletedProcess(command, process.wait(), stdout, stderr)


def _ask(request, descriptors=()):
    """Send a program and get its process id, or send a process id and get its exit status."""
    with _one_request_at_a_time:
        channel, messages = _server()
        socket.send_fds(channel, [b"."], descriptors)
        messages.send(request)
        return messages.recv()


@functools.cache
def _server():
    ours, theirs = socket.socketpair()
    with theirs:
        command, root = [sys.executable, "-m", __name__], Path(__file__).parents[1]
        server = subprocess.Popen(command, stdin=theirs, cwd=root)
    for cleanup in (ours.close, server.wait, server.kill):  # the last one runs first
        atexit.register(cleanup)
    return ours, Connection(os.dup(ours.fileno()))


# The functions below run in the server, and in the processes that it forks.


def _preload(package):
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        if module.name not in _NOT_PRELOADED:
            (_preload if module.ispkg else importlib.import_module)(f"{package}.{module.name}")


def _warm_up():
    import anyio
    from pydantic_ai.messages import ModelMessagesTypeAdapter

    from orchestrator import Budget, Config, RateLimit

    _preload("orchestrator")
    _preload("sandbox._host")
    for library in _LIBRARIES:
        importlib.import_module(library)
    anyio.run(anyio.sleep, 0)  # loads the asyncio backend
    # Each of these builds its schema at its first use.
    ModelMessagesTypeAdapter.validate_python([])
    for model in (Budget, Config, RateLimit):
        model()
    # Otherwise each child's garbage collector would walk all these objects, and so copy them.
    gc.freeze()


def _serve():
    """Answer requests. This returns only in a child, with what that child is to run."""
    with socket.socket(fileno=os.dup(0)) as channel, Connection(os.dup(0)) as messages:
        while True:
            marker, descriptors, _, _ = socket.recv_fds(channel, 1, 3)
            if not marker:
                sys.exit()
            if isinstance(request := messages.recv(), int):
                ended, status = os.waitpid(request, os.WNOHANG)
                messages.send(os.waitstatus_to_exitcode(status) if ended else None)
            elif pid := os.fork():
                for descriptor in descriptors:
                    os.close(descriptor)
                messages.send(pid)
            else:
                return descriptors, *request


def _become(descriptors, arguments, folder, environment):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)
        os.close(descriptor)
    sys.stdin = sys.__stdin__ = _stream(0, "r")
    sys.stdout = sys.__stdout__ = _stream(1, "w", line_buffering=os.isatty(1))
    sys.stderr = sys.__stderr__ = _stream(2, "w", line_buffering=True, errors="backslashreplace")
    match arguments:
        case ["-m", module, *rest]:
            sys.path[0], sys.argv[1:] = folder, rest
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *rest]:
            sys.path[0], sys.argv = "", ["-c", *rest]
            main = sys.modules["__main__"] = types.ModuleType("__main__")
            exec(code, vars(main))
        case [script, *_]:
            sys.path[0], sys.argv = str(Path(script).parent), arguments
            runpy.run_path(script, run_name="__main__")


def _stream(descriptor, mode, **options):
    return io.TextIOWrapper(os.fdopen(descriptor, f"{mode}b", closefd=False), **options)


if __name__ == "__main__":
    _warm_up()
    _become(*_serve())
