"""Shows a form under the running cell, and waits for a person's reply to that form alone."""

import contextvars
import json
import sys
from dataclasses import dataclass
from functools import partial
from html import escape
from typing import Any, Literal

import anyio

from orchestrator._core.tree.scope import CURRENT_NODE
from orchestrator._display.text import printable, spelt_out
from orchestrator._notebook.widgets.executions import executions_of
from orchestrator._notebook.widgets.front_end import OutputArea, probe_widgets, running_kernel
from orchestrator._notebook.widgets.input_box import read_input
from orchestrator._records.approvals import ApprovalRequest, Decision, exposure_of
from orchestrator._records.text import as_exact_json
from orchestrator._records.trace import Node, agent_of
from orchestrator._spec.declarations.human import POLL_INTERVAL, one_question_at_a_time
from sandbox.embedding import run_in_thread

_WAITING, _ACCEPTED, _DENIED, _WITHDRAWN = "#d08a1d", "#2ea07a", "#e5484d", "#8a8f98"
# The styles are inline, because a notebook that is not trusted loses its style sheets.
_CARD = "max-width:760px;margin:4px 0;padding:6px 12px;font-size:13px;line-height:1.5"
_TEXT_STYLE = (
    "margin:2px 0;padding:0;color:inherit;background:transparent;white-space:pre-wrap;"
    "overflow-wrap:anywhere;word-break:normal;line-height:1.5"
)
_LONGEST_LINE = 80
_LAYOUT = "\n\t"
_LONGEST_TASK = 300
_SECONDS_TO_STOP = 5

waiting_for_answers: list[Node] = []
"""The work whose questions are open, or are queued behind an open one. Its run has not paused."""


@dataclass(frozen=True)
class Form:
    """What a person is asked."""

    kind: Literal["question", "approval"]
    title: str
    body: str
    """HTML, in which all that a model chose has been escaped."""
    prompt: str
    """The same as text, for an input box."""

    def read_typed(self, typed: str) -> Decision:
        """Interpret what was typed into an input box."""
        if self.kind == "question":
            return Decision(True, typed)
        if (reply := typed.strip()).lower() in ("y", "yes"):
            return Decision(True)
        return Decision(False, "" if reply.lower() in ("n", "no") else reply)


def _as_paragraph(untrusted: str) -> str:
    """Return HTML that shows text as it is. A notebook typesets no maths in a `pre`."""
    font = "font-family:inherit;font-size:14px"
    return f'<pre style="{_TEXT_STYLE};{font}">{escape(printable(untrusted))}</pre>'


async def _ask(form: Form) -> Decision:
    """Wait for the reply to a form. It is a widget if possible, and otherwise an input box."""
    async with one_question_at_a_time():
        if not await _has_widgets():
            return form.read_typed(await read_input(form.prompt))
        try:
            return await _ask_with_widget(form)
        except anyio.get_cancelled_exc_class() as error:
            # The form itself says that it was withdrawn, so the block must not print that too.
            cancellation = error
    raise cancellation


async def _has_widgets() -> bool:
    if running_kernel() is None:
        return False
    probe = await run_in_thread(partial(contextvars.copy_context().run, probe_widgets))
    while probe and probe.may_yet_answer:
        await anyio.sleep(POLL_INTERVAL)
    return bool(probe and probe.works)


async def _ask_with_widget(form: Form) -> Decision:
    from orchestrator._notebook.widgets.widgets import Widget

    kernel = running_kernel()
    executions, cell = executions_of(kernel), kernel.get_parent("shell")
    replies: list[Decision] = []
    was_cleared = False

    def receive(message: dict[str, Any]) -> None:
        nonlocal was_cleared
        if message.get("type") == "removed":
            was_cleared = True
        elif message.get("type") == "hello":
            widget.send({"type": "form", "kind": form.kind, "html": _card(form, _WAITING)})
        elif message.get("type") == "reply" and isinstance(text := message.get("text"), str):
            replies.append(Decision(message.get("approved") is True, text))

    def conclude(colour: str, state: str, text: str = "") -> None:
        output.show(_card(form, colour, state, text), f"{form.prompt}\n{state} {printable(text)}")

    output, widget = OutputArea(), Widget("form", receive)
    unanswered = _card(form, _WITHDRAWN, "Not answered when this notebook was saved.")
    try:
        output.show_widget(widget, unanswered, form.prompt)
        while not replies:
            if was_cleared or executions.was_run_again(cell):
                # A denial would not do: the run would go on, to ask again where nobody sees it.
                print(f"The {form.kind}'s form was cleared, with no reply.", file=sys.stderr)
                if executions.stop(cell):
                    await anyio.sleep(_SECONDS_TO_STOP)  # the interrupt cancels the cell's own runs
                raise EOFError("nobody can answer, because the cell was cleared or run again")
            await anyio.sleep(POLL_INTERVAL)
    except BaseException:
        conclude(_WITHDRAWN, "Withdrawn. It no longer takes a reply.")
        raise
    reply = replies[0]
    if form.kind == "question":
        conclude(_ACCEPTED, "Answered:", reply.text)
    elif reply.approved:
        conclude(_ACCEPTED, "Approved.")
    else:
        conclude(_DENIED, "Denied:" if reply.text else "Denied.", reply.text)
    return reply


def _card(form: Form, colour: str, state: str = "", text: str = "") -> str:
    ending = f"<div><b>{state}</b></div>" if state else ""
    return (
        '<div class="orc-card tex2jax_ignore mathjax_ignore" '
        f'style="{_CARD};border-left:3px solid {colour};background-color:rgba(136,136,136,0.08)">'
        f"<div><b>{escape(printable(form.title))}</b></div>"
        f"{form.body}{ending}{_as_paragraph(text) if text else ''}</div>"
    )


async def ask_in_notebook(question: str) -> str:
    """Ask a question under the running cell, in a form of its own.

        class Assistant(Agent):
            tools = [HumanTool(ask_in_notebook)]

    The form names the agent that asks, and its task. Questions are asked one at a time. If the
    wait is cancelled, the form says that the question was withdrawn, and takes no answer. Clearing
    the cell, or running it again, interrupts it. Where there are no widgets, the question is asked
    in the front end's input box, or on the terminal.

    Args:
        question: The text to show. Control characters in it are shown as escapes.

    Returns:
        What the person typed.

    Raises:
        NotImplementedError: The program that runs the notebook takes no input, as with nbclient.
        EOFError: The input has ended, or the form was cleared after its cell had ended.
    """
    if not (work := CURRENT_NODE.get()):
        return await _ask_question(question, None)
    waiting_for_answers.append(work)
    try:
        return await _ask_question(question, agent_of(work))
    finally:
        waiting_for_answers.remove(work)


async def _ask_question(question: str, agent: Node | None) -> str:
    def make_form() -> Form:
        title = f"Question from {agent.name}" if agent else "Question"
        body = (_task(agent.input) if agent and agent.input else "") + _as_paragraph(question)
        prompt = printable(f"{agent.name} asks: {question} " if agent else f"{question} ")
        return Form("question", title, body, prompt)

    # A model chose the question's length, so it is not escaped on the event loop.
    return (await _ask(await run_in_thread(make_form))).text


def _task(untrusted: str) -> str:
    """Show both ends of a long task, because the tasks of one agent often begin alike."""
    task, half = " ".join(untrusted.split()), _LONGEST_TASK // 2
    if len(task) > _LONGEST_TASK:
        task = f"{task[:half]} ... {task[-half:]}"
    font = "font-family:inherit;font-size:12px;opacity:0.8"
    return f'<pre style="{_TEXT_STYLE};{font}">Its task: {escape(printable(task))}</pre>'


async def ask_for_decision(request: ApprovalRequest, call: Node | None = None) -> Decision:
    """Show a request under the running cell, and wait for the reply. `call` is its node."""
    if request.kind == "question":
        return Decision(True, await _ask_question(request.arguments["question"], agent_of(call)))
    # A model chose the arguments' size, so they are not formatted on the event loop.
    return await _ask(await run_in_thread(partial(_form_for, request)))


def _form_for(request: ApprovalRequest) -> Form:
    arguments = [_argument(name, value) for name, value in request.arguments.items()]
    call = spelt_out(f"{request.tool} {as_exact_json(request.arguments)}")
    warning = f"{exposure_of(request)}\n" if request.exposed_by else ""
    return Form(
        "approval",
        f"{request.agent} asks to call {request.tool}",
        (warning and _as_paragraph(warning))
        + ("".join(arguments) or "<div>It has no arguments.</div>"),
        f"{printable(warning)}Approve {call}? [y, n, or a reason to deny] ",
    )


def _argument(name: str, value: object) -> str:
    text = as_exact_json(value)
    if isinstance(value, str) and "\n" in value:
        text = value
    elif len(text) > _LONGEST_LINE and isinstance(value, dict | list):
        text = json.dumps(value, indent=2, ensure_ascii=False, default=as_exact_json)
    box = "padding:2px 8px;font-size:12px;background-color:rgba(136,136,136,0.14)"
    return (
        f'<div style="margin-top:4px">{escape(spelt_out(name))}</div>'
        f'<pre style="{_TEXT_STYLE};{box}">\n{escape(spelt_out(text, keep=_LAYOUT))}</pre>'
    )
