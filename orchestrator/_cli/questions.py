"""Asks a person on the terminal: a `HumanTool`'s questions, and what a paused run waits for."""

import os
import select
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeAlias

import anyio

from orchestrator._api.chat import Chat
from orchestrator._display.text import spelt_out, visible, write
from orchestrator._records.approvals import ApprovalRequest, exposure_of
from orchestrator._records.outcome import Outcome
from orchestrator._records.text import as_exact_json
from orchestrator._spec.declarations.human import POLL_INTERVAL, one_question_at_a_time

Reply: TypeAlias = Callable[[Chat], Awaitable[Outcome]]

_YES, _NO = ("y", "yes"), ("n", "no")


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


def has_terminal() -> bool:
    """Say whether a person can both read a request and type a reply."""
    return sys.stdin.isatty() and sys.stderr.isatty()


def describe(request: ApprovalRequest) -> str:
    """Give a request in full. What a model chose is indented, so it cannot pass for our text."""
    if request.kind == "question":
        heading = f"{request.agent} asks:"
        lines = str(request.arguments.get("question", "")).split("\n")
    else:
        lines = [f"{name} = {as_exact_json(value)}" for name, value in request.arguments.items()]
        arguments = " with:" if lines else ", with no arguments."
        heading = f"{request.agent} wants to call {request.tool}{arguments}"
    warning = f"{spelt_out(exposure_of(request))}\n" if request.exposed_by else ""
    return warning + "\n  ".join(map(spelt_out, [heading, *lines]))


async def ask(request: ApprovalRequest) -> Reply | None:
    """Ask until there is a clear reply. Return `None` if the input ends first."""
    write(describe(request), sys.stderr)
    if request.kind == "question":
        answer = await read_answer("? ")
        return None if answer is None else partial(Chat.answer, id=request.id, text=answer)
    while (line := await read_answer("Approve? [y, n, or n REASON] ")) is not None:
        word, _, reason = line.strip().partition(" ")
        # A "yes" with more after it may be a condition, which nothing would enforce.
        if word.lower() in _YES and not reason:
            return partial(Chat.approve, id=request.id)
        if word.lower().rstrip(",:") in _NO:
            return partial(Chat.deny, id=request.id, reason=reason.strip())
    return None


async def wants_to_continue() -> bool:
    prompt = "The last turn was cut short. Resume it? [y, n] "
    while (line := await read_answer(prompt)) is not None:
        if (word := line.strip().lower()) in _YES + _NO:
            return word in _YES
    return False
