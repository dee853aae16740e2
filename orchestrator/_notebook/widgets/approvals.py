"""Asks a person, in a notebook, about a request that a paused tree waits for."""

import json
import re
from functools import partial
from html import escape

from orchestrator._notebook.widgets.forms import TEXT_STYLE, Form, ask, ask_question, printable
from orchestrator._records.approvals import ApprovalRequest, Decision
from orchestrator._records.text import as_json
from sandbox.embedding import run_in_thread

# These take no room on a screen, so two arguments that differ by them would look the same.
_INVISIBLE = re.compile("[\xad\u061c\u200b-\u200f\u2060-\u2064\ufeff\U000e0000-\U000e007f]")
_LONGEST_LINE = 80


async def ask_for_decision(request: ApprovalRequest) -> Decision:
    """Show a request under the running cell, and wait for the person's reply."""
    if request.kind == "question":
        title = f"Question from {request.agent}"
        return Decision(True, await ask_question(request.arguments["question"], title))
    # A model chose the arguments' size, so they are not formatted on the event loop.
    return await ask(await run_in_thread(partial(_form_for, request)))


def _form_for(request: ApprovalRequest) -> Form:
    arguments = [_argument(name, value) for name, value in request.arguments.items()]
    call = _unmasked(f"{request.tool} {as_json(request.arguments)}")
    return Form(
        "approval",
        f"{request.agent} asks to call {request.tool}",
        "".join(arguments) or "<div>It has no arguments.</div>",
        f"Approve {call}? [y, n, or a reason to deny] ",
        _read_typed,
    )


def _argument(name: str, value: object) -> str:
    text = as_json(value)
    if isinstance(value, str) and "\n" in value:
        text = value
    elif len(text) > _LONGEST_LINE and isinstance(value, dict | list):
        text = json.dumps(value, indent=2, ensure_ascii=False, default=as_json)
    box = "padding:2px 8px;font-size:12px;background-color:rgba(136,136,136,0.14)"
    return (
        f'<div style="margin-top:4px">{escape(_unmasked(name))}</div>'
        f'<pre style="{TEXT_STYLE};{box}">\n{escape(_unmasked(text))}</pre>'
    )


def _unmasked(text: str) -> str:
    return _INVISIBLE.sub(lambda match: json.dumps(match[0]).strip('"'), printable(text))


def _read_typed(typed: str) -> Decision:
    reply = typed.strip()
    if reply.lower() in ("y", "yes"):
        return Decision(True)
    return Decision(False, "" if reply.lower() in ("n", "no") else reply)
