"""Asks for a line of text where there are no widgets."""

import ctypes
import select
import sys
import threading
from typing import Any

import anyio

from orchestrator._notebook.widgets import ipykernel_internals
from orchestrator._notebook.widgets.front_end import running_kernel
from orchestrator._spec.declarations.human import POLL_INTERVAL
from sandbox.embedding import run_in_thread

_END_OF_FILE = "\x04"


async def read_input(prompt: str) -> str:
    """Do as `input` does. If it is cancelled, it leaves nothing waiting for the next answer."""
    kernel = running_kernel()
    if kernel is not None and ipykernel_internals.is_supported():
        return await _from_front_end(kernel, prompt)
    if kernel is None and sys.platform != "win32" and sys.stdin and sys.stdin.isatty():
        return await _from_terminal(prompt)
    return await _from_builtin_input(prompt)


async def _from_front_end(kernel: Any, prompt: str) -> str:
    """Use the front end's input box, and take only the reply to this request.

    The kernel's own `input` takes the first reply to any request, such as a withdrawn one.
    """
    from IPython.core.error import StdinNotImplementedError

    cell = kernel.get_parent("shell")
    if not cell.get("content", {}).get("allow_stdin"):
        raise StdinNotImplementedError(
            "nobody can answer, because the program that runs this notebook takes no input"
        )
    session, socket = kernel.session, kernel.stdin_socket
    sys.stdout.flush()
    sys.stderr.flush()
    while socket.poll(0):
        socket.recv_multipart()
    client = ipykernel_internals.client_of_running_cell(kernel)
    content = {"prompt": prompt, "password": False}
    asked = session.send(socket, "input_request", content, cell, ident=client)["header"]["msg_id"]
    while True:
        _, reply = session.recv(socket)
        if reply is None:
            await anyio.sleep(POLL_INTERVAL)
        # A console does not say what it replies to, but it only ever has one prompt open.
        elif reply["parent_header"].get("msg_id", asked) == asked:
            answer: str = reply["content"]["value"]
            if answer == _END_OF_FILE:
                raise EOFError("nobody is there to answer")
            return answer


async def _from_terminal(prompt: str) -> str:
    import termios

    termios.tcflush(sys.stdin, termios.TCIFLUSH)  # what was typed earlier is not the answer
    print(prompt, end="", flush=True)
    # A thread that is blocked on a terminal cannot be interrupted, so a whole line is awaited.
    while not select.select([sys.stdin], [], [], 0)[0]:
        await anyio.sleep(POLL_INTERVAL)
    if line := sys.stdin.readline():
        return line.rstrip("\r\n")
    raise EOFError("nobody is there to answer")


async def _from_builtin_input(prompt: str) -> str:
    asking: list[int] = []

    def ask() -> str:
        asking.append(threading.get_ident())
        try:
            return input(prompt)
        finally:
            asking.clear()

    try:
        return await run_in_thread(ask)
    finally:
        # A kernel's `input` polls until it is answered or interrupted. It is interrupted here, or
        # it would take the answer to the next question.
        for thread in asking[:]:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(thread), ctypes.py_object(KeyboardInterrupt)
            )
