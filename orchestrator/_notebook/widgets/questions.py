"""Asks a person questions in a notebook."""

from functools import partial

from orchestrator._notebook.widgets.forms import Form, as_paragraph, ask, printable
from orchestrator._records.approvals import Decision
from sandbox.embedding import run_in_thread


async def ask_in_notebook(question: str) -> str:
    """Ask a question under the running cell, in a form of its own.

        class Assistant(Agent):
            tools = [HumanTool(ask_in_notebook)]

    Questions are asked one at a time. If the wait is cancelled, the form says that the question
    was withdrawn, and takes no answer. Where there are no widgets, the question is asked in the
    front end's input box, or on the terminal.

    Args:
        question: The text to show. Control characters in it are shown as escapes.

    Returns:
        What the person typed.

    Raises:
        NotImplementedError: The program that runs the notebook takes no input, as with nbclient.
        EOFError: The input has ended, so nobody can answer.
    """
    return await ask_question(question, "Question")


async def ask_question(question: str, title: str) -> str:
    def make_form() -> Form:
        prompt = f"{printable(question)} "
        return Form("question", title, as_paragraph(question), prompt, partial(Decision, True))

    # A model chose the question's length, so it is not escaped on the event loop.
    return (await ask(await run_in_thread(make_form))).text
