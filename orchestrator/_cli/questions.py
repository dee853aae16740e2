"""Asks a person questions in a terminal."""

import os
import select
import sys

import anyio

from orchestrator._display.text import visible
from orchestrator._spec.declarations.human import POLL_INTERVAL, one_question_at_a_time


async def ask_in_terminal(question: str) -> str:
    """Ask a question on standard error, and read the answer from standard input.

        class Assistant(Agent):
            tools = [HumanTool(ask_in_terminal)]

    Questions are asked one at a time. If the wait is cancelled, the person is told that the
    question was withdrawn.

    Args:
        question: The text to show. Control characters in it are shown as escapes.

    Returns:
        The next line of input, without its line ending.

    Raises:
        EOFError: Standard input has ended, so nobody can answer.
    """
    async with one_question_at_a_time():
        answer = await read_answer(f"{visible(question)}\n? ")
    if answer is None:
        raise EOFError("nobody is there to answer")
    return answer


async def read_answer(prompt: str) -> str | None:
    """Read a line as `read_line` does. What was typed before the prompt is not its answer."""
    if sys.stdin.isatty():
        import termios

        termios.tcflush(sys.stdin, termios.TCIFLUSH)
    return await read_line(prompt)


async def read_line(prompt: str) -> str | None:
    """Read a line of standard input, or return `None` at end of file.

    Unlike `input`, it can be cancelled, and it never reads beyond the end of the line.
    """
    print(prompt, end="", file=sys.stderr, flush=True)
    line = bytearray()
    while not line.endswith(b"\n"):
        # Standard input is polled, because it may be a file, which an event loop cannot wait on.
        if not select.select([sys.stdin], [], [], 0)[0]:
            await anyio.sleep(POLL_INTERVAL)
        elif byte := os.read(sys.stdin.fileno(), 1):
            line += byte
        else:
            break
    return line.decode(errors="replace").rstrip("\r\n") if line else None
