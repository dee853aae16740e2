"""The guest's end of its socket, through which it exchanges messages with the host."""

import os
import threading

import msgspec
from msgspec import Raw

from sandbox._wire import bounds
from sandbox._wire.messages import (
    LENGTH,
    Call,
    FindModule,
    Halt,
    Message,
    ModuleFile,
    Print,
    Raise,
    Return,
    ToGuest,
    frame,
)
from sandbox._wire.output import HEAD_SIZE, OutputTail

SOCKET_FD = 63
"""The socket's descriptor.

It is higher than any other that a guest can have, so the seccomp filter needs only one comparison
to let a guest close every descriptor but this one.
"""

# The Python interpreter wraps `os.write`, and a snippet may replace either function.
plain_read, plain_write = os.read, os.write

decode = msgspec.msgpack.Decoder(ToGuest).decode


class Channel:
    tail: OutputTail
    """Set after the fork, because each guest has its own."""

    def __init__(self) -> None:
        self.connected = False
        """Whether this is a guest that is ready for snippets, and not the fork server."""
        self.halted = False
        self.lock = threading.RLock()
        """Is held for each exchange. The main thread holds it between runs, so that a thread which
        a snippet has left behind cannot speak out of turn."""
        self.lock.acquire()
        self._printed = 0
        self._buffer = bytearray()

    def begin_run(self) -> None:
        self.halted = False
        self._printed = 0

    def print(self, text: bytes) -> None:
        """Pass output on at once, so that the host has it even if the guest is then killed."""
        if self.halted:
            return
        with self.lock:
            room = HEAD_SIZE - self._printed
            if head := text[:room]:
                self._printed += len(head)
                self.send(Print(head))
            if len(text) > room:
                self.tail.append(text[room:])

    def call(self, name: str, args: bytes, kwargs: bytes = b"\x80") -> Return | Raise | Halt:
        with self.lock:
            if self.halted:
                return Halt()
            self.send(Call(name, Raw(args), Raw(kwargs)))
            reply = self.receive()
            assert isinstance(reply, Return | Raise | Halt)
            self.halted = isinstance(reply, Halt)
            return reply

    def find_module(self, name: str) -> ModuleFile:
        with self.lock:
            self.send(FindModule(name))
            reply = self.receive()
        assert isinstance(reply, ModuleFile)
        return reply

    def send(self, message: Message) -> None:
        data = memoryview(frame(message))
        while data:
            data = data[plain_write(SOCKET_FD, data) :]

    def receive(self) -> ToGuest:
        (length,) = LENGTH.unpack(self._read(LENGTH.size))
        message: ToGuest = decode(self._read(length))
        return message

    def _read(self, size: int) -> bytearray:
        while (missing := size - len(self._buffer)) > 0:
            chunk = plain_read(SOCKET_FD, min(max(missing, 400), 256 * bounds.KB))
            if not chunk:
                os._exit(0)
            self._buffer += chunk
        data = self._buffer[:size]
        del self._buffer[:size]
        return data
