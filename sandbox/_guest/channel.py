"""The guest's end of its socket, through which it exchanges messages with the host."""

import io
import itertools
import mmap
import os
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import NoReturn

import msgspec
from msgspec import Raw

from sandbox._guest.tape import Tape
from sandbox._wire import bounds
from sandbox._wire.messages import (
    LENGTH,
    Answer,
    Call,
    CancelStarted,
    FilePiece,
    FindPart,
    Halt,
    LostVariableRead,
    Message,
    Part,
    Print,
    ReadFile,
    Readings,
    SkipTime,
    Start,
    TimeUp,
    ToGuest,
    Wait,
    frame,
    frame_in_pieces,
)
from sandbox._wire.output import (
    BATCH_END,
    BATCH_OFFSET,
    BATCH_START,
    HEAD_SIZE,
    MAY_BATCH,
    SHARED_SIZE,
    OutputTail,
)

SOCKET_FD = 63
"""The socket's descriptor.

It is higher than any other that a guest can have, so the seccomp filter needs only one comparison
to let a guest close every descriptor but this one.
"""

NO_KEYWORDS = b"\x80"
SMALL_READ = 400
"""Python can allocate this many bytes from memory that it already has."""
# The Python interpreter wraps `os.write`, and a snippet may replace either function.
plain_read, plain_write = os.read, os.write
_plain_exit = os._exit

decode = msgspec.msgpack.Decoder(ToGuest).decode


def _write(piece: bytes | Raw) -> None:
    sent = plain_write(SOCKET_FD, piece)
    while sent < len(piece):
        sent += plain_write(SOCKET_FD, memoryview(piece)[sent:])


class Channel:
    def __init__(self) -> None:
        self.connected = False
        """Whether this is a guest that is ready for snippets. Until then it sends nothing."""
        self.libraries: tuple[str, ...] = ()
        """What the host reads for this guest, apart from the standard library's modules."""
        self.halted = False
        self.is_between_runs = False
        """Whether variables are being saved or restored, which can run a snippet's code."""
        self.lock = threading.RLock()
        """Is held for each exchange. The main thread holds it between runs, so that a thread which
        a snippet has left behind cannot speak out of turn."""
        self.lock.acquire()
        self.calls = Calls(self)
        self.tape = Tape(lambda: self._exit_with(Readings(None)))
        self._printed = 0
        """How many bytes of the run's output have been passed on."""
        self._has_batch = False
        self._to_send = HEAD_SIZE
        """How many bytes of a run's output go in `Print` messages."""
        self.unread: list[ToGuest] = []
        """A rehearsal's messages, or what a replay had sent ahead when a file was asked for."""
        # A confined guest could not make a reader. Its socket takes the place of this descriptor.
        os.dup2(0, SOCKET_FD)
        self._socket = io.BufferedReader(io.FileIO(SOCKET_FD, closefd=False), SMALL_READ)

    def share_memory(self, descriptor: int) -> None:
        """Call this after the fork, because each guest has its own memory for output."""
        self._shared = mmap.mmap(descriptor, SHARED_SIZE)
        self._shared.seek(BATCH_START)
        self._tail = OutputTail(memoryview(self._shared))
        self._words = self._tail.words

    def begin_run(self, max_concurrent_calls: int, streams_output: bool = False) -> None:
        self.calls.begin_run(max_concurrent_calls)
        self.halted = False
        self._printed = 0
        # The extra byte tells the host that there was more.
        self._to_send = bounds.STREAMED_OUTPUT_SIZE + 1 if streams_output else HEAD_SIZE

    def print(self, text: bytes) -> None:
        """Put output where the host will get it even if the guest is then killed."""
        if self.halted or self.is_between_runs:
            return
        self.lock.acquire()  # `with` would add a tenth to the time of printing a line
        try:
            if self._words[MAY_BATCH]:
                try:
                    self._shared.write(text)
                except ValueError:  # it does not fit, and none of it was written
                    pass
                else:
                    if not self._has_batch:
                        self._has_batch, self._words[BATCH_OFFSET] = True, self._printed
                    self._words[BATCH_END] = self._shared.tell()
                    return
            if self._has_batch:
                self._pass_on_batch()
            self._pass_on(text)
        finally:
            self.lock.release()

    def _pass_on_batch(self) -> None:
        # The batch is kept if this fails, as it does where the snippet has used up the stack.
        self._pass_on(self._shared[BATCH_START : self._shared.tell()])
        self._has_batch, self._words[BATCH_END] = False, 0
        self._shared.seek(BATCH_START)

    def _pass_on(self, text: bytes) -> None:
        room = max(HEAD_SIZE - self._printed, 0)
        size = min(len(text), self._to_send - self._printed)
        for start in range(0, size, HEAD_SIZE):
            _write(frame(Print(text[start : min(start + HEAD_SIZE, size)])))
        if len(text) > room:
            self._tail.append(text[room:])
        self._printed += len(text)

    def ask(self, request: Call | Wait) -> Answer | TimeUp:
        with self.lock:
            if self.halted or self.is_between_runs:
                return Halt()
            self.send(request)
            reply = self.receive()
            assert isinstance(reply, Answer | TimeUp)
            self.halted = isinstance(reply, Halt)
            return reply

    def read_file(self, path: str, piece: int) -> FilePiece:
        with self.lock:
            self.send(ReadFile(path, piece))
            while not isinstance(reply := self._read_message(), FilePiece):
                self.unread.append(reply)
        return reply

    def find_part(self, key: str) -> bytes:
        self.send(FindPart(key))
        part = self.receive()
        assert isinstance(part, Part)
        return part.data

    def send(self, message: Message) -> None:
        if self._has_batch:  # the log has a digest of what was printed before each call
            self._pass_on_batch()
        pieces = frame_in_pieces(message)
        if type(message) is not ReadFile and (news := self.tape.take_news()):
            pieces[0] = frame(news) + pieces[0]
        for piece in pieces if self.connected else ():
            _write(piece)

    def receive(self) -> ToGuest:
        return self.unread.pop(0) if self.unread else self._read_message()

    def _read_message(self) -> ToGuest:
        while True:
            message: ToGuest = decode(self._read(*LENGTH.unpack(self._read(LENGTH.size))))
            if type(message) is not SkipTime:
                return message
            self.tape.skip_time(message.seconds)

    def stop_at_lost_variable(self, name: str) -> NoReturn:
        self._exit_with(LostVariableRead(name))

    def _exit_with(self, message: Message) -> NoReturn:
        """Give up a replay. The guest exits, because a snippet could catch an error."""
        plain_write(SOCKET_FD, frame(message))
        _plain_exit(0)

    def _read(self, size: int) -> bytes:
        data = self._socket.read(size)
        if len(data) < size:  # the host has gone
            _plain_exit(0)
        return data


class Calls:
    """A snippet's calls to the host, one at a time or side by side.

    Each call that is started gets a ticket, which is never used again in this guest. All calls are
    forgotten when the next run begins. The host has cancelled them by then.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._tickets = itertools.count(1)
        self._held_back: OrderedDict[int, Start] = OrderedDict()
        self._numbers: dict[int, int] = {}
        """Maps the ticket of each call in flight to the number that the host knows it by."""
        self._in_flight: dict[int, int] = {}
        """The same the other way round."""
        self._answers: OrderedDict[int, Answer] = OrderedDict()
        """The answers that came while `call` was waiting for another one."""
        self._sent = 0
        self.at_once = 1
        """How many calls the host lets this run have in flight."""
        self.call_in_task: Callable[[str, bytes, bytes], Answer] | None = None
        """Takes the place of `call` while a Python snippet has tasks, to let the others run."""

    def begin_run(self, at_once: int) -> None:
        self.at_once = at_once
        if self._sent:
            self._sent = 0
            for calls in (self._held_back, self._numbers, self._in_flight, self._answers):
                calls.clear()

    def call(self, name: str, args: bytes, kwargs: bytes = NO_KEYWORDS) -> Answer:
        """Make a call, and wait for its answer. Those that are in flight keep running."""
        with self._channel.lock:
            if not self._sent:
                answer = self._channel.ask(Call(name, Raw(args), Raw(kwargs)))
                assert not isinstance(answer, TimeUp)
                return answer
            ticket = self.start(name, args, kwargs)
            while ticket not in self._answers and not self._channel.halted:
                self._receive(None)
            return self._answers.pop(ticket, Halt())

    def start(self, name: str, args: bytes, kwargs: bytes = NO_KEYWORDS) -> int:
        """Begin a call, or queue it for a slot, and return its ticket."""
        if self._channel.is_between_runs:
            raise RuntimeError("the host cannot be called while variables are saved or restored")
        with self._channel.lock:
            ticket = next(self._tickets)
            self._held_back[ticket] = Start(name, Raw(args), Raw(kwargs))
            self._send_what_fits()
            return ticket

    def cancel(self, ticket: int) -> None:
        """Give up a call. This does nothing if its answer has been taken."""
        with self._channel.lock:
            self._held_back.pop(ticket, None)
            self._answers.pop(ticket, None)
            if (number := self._numbers.pop(ticket, None)) and not self._channel.halted:
                del self._in_flight[number]
                self._channel.send(CancelStarted(number))

    def wait(self, seconds: float | None = None) -> tuple[int, Answer] | None:
        """Return the ticket and the answer of the next call to end, or `None` after `seconds`.

        A `Halt` comes with the ticket 0. Without `seconds`, a call must be pending.
        """
        with self._channel.lock:
            if not self._answers:
                self._receive(seconds)
            if self._channel.halted:
                return 0, Halt()
            return self._answers.popitem(last=False) if self._answers else None

    def _receive(self, seconds: float | None) -> None:
        # A slot that an answer or a cancellation has freed is filled only now. Otherwise a call
        # would be sent just before an error, or the next cancellation, gave it up.
        self._send_what_fits()
        reply = self._channel.ask(Wait(seconds))
        if not isinstance(reply, Halt | TimeUp):
            ticket = self._in_flight.pop(reply.call)
            del self._numbers[ticket]
            self._answers[ticket] = reply

    def _send_what_fits(self) -> None:
        while self._held_back and len(self._in_flight) < self.at_once and not self._channel.halted:
            ticket, start = self._held_back.popitem(last=False)
            self._sent += 1
            self._numbers[ticket], self._in_flight[self._sent] = self._sent, ticket
            self._channel.send(start)
