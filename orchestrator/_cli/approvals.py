"""Shows what a paused run waits for, and gets a person's reply on the terminal."""

import json
import shlex
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeAlias

from orchestrator._api.chat import Chat
from orchestrator._cli.questions import read_answer
from orchestrator._display.text import write
from orchestrator._records.approvals import ApprovalRequest
from orchestrator._records.outcome import Outcome
from orchestrator._records.text import as_json

Reply: TypeAlias = Callable[[Chat], Awaitable[Outcome]]

_YES, _NO = ("y", "yes"), ("n", "no")


def has_terminal() -> bool:
    """Say whether a person can both read a request and type a reply."""
    return sys.stdin.isatty() and sys.stderr.isatty()


def describe(request: ApprovalRequest) -> str:
    """Give a request in full. What a model chose is indented, so it cannot pass for our text."""
    if request.kind == "question":
        heading = f"{request.agent} asks:"
        lines = str(request.arguments.get("question", "")).split("\n")
    else:
        lines = [f"{name} = {as_json(value)}" for name, value in request.arguments.items()]
        arguments = " with:" if lines else ", with no arguments."
        heading = f"{request.agent} wants to call {request.tool}{arguments}"
    return "\n  ".join(map(_spelt_out, [heading, *lines]))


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
    prompt = "The last turn was cut short. Go on with it? [y, n] "
    while (line := await read_answer(prompt)) is not None:
        if (word := line.strip().lower()) in _YES + _NO:
            return word in _YES
    return False


def explain_pause(pending: list[ApprovalRequest], agent: str, *, is_stored: bool) -> None:
    """Say what is left unanswered as the command ends, and how to answer it later."""
    if not has_terminal():
        for request in pending:
            write(describe(request), sys.stderr)
        write("There is no terminal to ask on, so nothing was approved or answered.", sys.stderr)
    if is_stored:
        # The store's URL is left out, because it may hold a password.
        command = shlex.join(["orchestrator", "chat", agent, "--resume", pending[0].conversation])
        write(f"To go on, run this on a terminal, with the same store: {command}", sys.stderr)
    else:
        write("The run is lost. With --store, it could go on later.", sys.stderr)


def _spelt_out(line: str) -> str:
    """Escape all that a terminal would not show as itself, such as characters with no width."""
    if line.isprintable():
        return line
    return "".join(each if each.isprintable() else json.dumps(each)[1:-1] for each in line)
