import os
import select
import sys

import anyio

from orchestrator._display.text import visible
from orchestrator._spec.human import POLL_INTERVAL, one_question_at_a_time


async def ask_in_terminal(question: str) -> str:
    """Ask on standard error, and read a line of standard input."""
    async with one_question_at_a_time():
        # What was typed before this question was asked is not its answer.
        if sys.stdin.isatty():
            import termios

            termios.tcflush(sys.stdin, termios.TCIFLUSH)
        answer = await read_line(f"{visible(question)}\n? ")
    if answer is None:
        raise EOFError("nobody is there to answer")
    return answer


async def read_line(prompt: str) -> str | None:
    """A line, or `None` at end of file. Unlike `input`, it can be cancelled, and never reads on."""
    print(prompt, end="", file=sys.stderr, flush=True)
    line = bytearray()
    while not line.endswith(b"\n"):
        # Polled, because standard input may be a file, which an event loop cannot wait on.
        if not select.select([sys.stdin], [], [], 0)[0]:
            await anyio.sleep(POLL_INTERVAL)
        elif byte := os.read(sys.stdin.fileno(), 1):
            line += byte
        else:
            break
    return line.decode(errors="replace").rstrip("\r\n") if line else None
